"""The forms in which secrets arrive in arguments, and the ordinary values that look like them."""

import json

import pytest
from aiohttp import web

from tests.support.gateway import ALLOW_ALL, schema, tool

X = "canary7Qx9"
LONG = X + "Lm2Vb8Zr4Tk1Hs6Dn3Wc5Fy0Pg"
CARD = "4111" + "1111" * 3

COMMANDS = [
    f"echo {X} | docker login -u ada --password-stdin",
    f"echo -n '{X} a' | sudo -S ls",
    f'printf "%s" "{X}" | gh auth login --with-token',
    f"echo ada:{X} | sudo chpasswd",
    f"sudo -S ls <<< {X} && ls",
    f"htpasswd -b users bob {X} && ls",
    f"htpasswd -nbB -C 10 bob '{X}' > users",
    f"curl -H 'Authorization: Token {X}' https://a.example",
    f'curl -H "X-Api-Key: {X}" https://a.example',
    f"curl -u ada:{X} https://a.example",
    f"curl -sSu 'ada:a {X}' https://a.example",
    f"curl --user=ada:{X} https://a.example",
    f"curl -b 'sid={X}' https://a.example",
    f"curl -d 'user=ada&passwd={X}&next=1' https://a.example",
    f"mysql -u root -p{X} shop",
    f"/usr/bin/mysqldump -p'{X}' shop",
    f"sshpass -p {X} ssh host",
    f"docker login -u ada -p {X} registry",
    f"redis-cli -a {X} ping",
    f"sqlcmd -U sa -P {X} -Q go",
    f"ldapsearch -w {X} -x",
    f"login --password {X} --verbose",
    "login --password canary --verbose",
    f"login --password={X} --verbose",
    f"login --api-key '{X} more' --verbose",
    f"keytool -storepass {X} -list",
    f"openssl enc -pass pass:{X} -d",
    f"java -Dspring.datasource.password={X} App",
    f"PGPASSWORD={X} psql shop",
    f"export DB_PASS='{X}' && run",
    f"MYSQL_PWD={X} run",
    f"STRIPE_KEY={LONG} run",
    f"docker run -e AWS_SECRET_ACCESS_KEY={X} image",
    f"aws configure set aws_secret_access_key {X} --profile p",
    f"kubectl create secret generic db --from-literal=password={X} -n shop",
    f'$env:API_TOKEN = "{X}"; run',
]
TEXTS = [
    f"Authorization: Token {X}",
    f"authorization: Basic {X}==",
    f"Proxy-Authorization: NTLM {X}",
    f'Authorization: Digest username="ada", response="{X}"',
    f"Authorization: AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host, Signature={X}",
    f"Cookie: theme=dark; sid={X}",
    f"Set-Cookie: sid={X}; HttpOnly",
    f"Ocp-Apim-Subscription-Key: {X}",
    f"JSESSIONID={X}",
    f"redis://:{X}@db:6379/0",
    f"postgres://app:p@{X}@db/shop",
    f"https://{LONG}@git.example/a.git",
    f"jdbc:mysql://db/shop?user=app&password={X}",
    f"jdbc:oracle:thin:scott/{X}@db:1521",
    f"Server=db;User Id=sa;Password={X};",
    f"Driver=x;PWD={{a;{X}}};",
    f"AccountName=a;AccountKey={X}==;",
    f"https://a.example/blob?sv=1&sig={X}",
    f"https://a.example/o?X-Amz-Signature={X}",
    f"https://hooks.slack.com/services/T01/B01/{LONG}",
    f"https://discord.com/api/webhooks/123/{LONG}",
    f"password=a,b;c&{X}",
    f"db:\n  password:   two {X}\n  host: db",
    f"password: |\n  {X}\nhost: db",
    f"- name: DB_PASSWORD\n  value: {X}",
    f"{{'password' => '{X}'}}",
    f'config["secret"] = "{X}"',
    f'cut short: {{"credentials": {{"a": "{X}"}}',
    f"machine a.example login ada password {X}",
    f"my password is {X}",
    f"<password>{X}</password>",
    f'<wsse:Password Type="text"><![CDATA[{X}]]></wsse:Password>',
    f'<add key="ApiKey" value="{X}"/>',
    f"CREATE USER ada IDENTIFIED BY '{X}'",
    "ALTER ROLE ada WITH PASSWORD 'it''s canary'",
    f"UPDATE users SET password = '{X}' WHERE id = 1",
    f"INSERT INTO users (name, password) VALUES ('ada', 'one'), ('bo, b', '{X}')",
    *(prefix + LONG for prefix in ("xapp" + "-1-", "ya29" + ".", "pypi" + "-AgE", "shpat" + "_", "dop" + "_v1_")),
    *(prefix + LONG for prefix in ("hvs" + ".", "gsk" + "_", "lin" + "_api_", "dckr" + "_pat_", "123456789" + ":AA")),
    "SG" + f".{LONG}.{LONG}",
    "-----BEGIN PGP PRIVATE" + f" KEY BLOCK-----\n{X}",
    f"pay with {CARD} today",
    "4111 1111 " + "1111 1111",
    "3782-822463" + "-10005",
]
STRUCTURES = [
    *({name: X} for name in ("db_pass", "dbPass", "DBPASS", "pw", "user_pwd", "passcode", "auth", "encryption_key")),
    *({name: X} for name in ("password2", "password_confirm", "SECRET_KEY_BASE", "github_pat", "mnemonic", "creds")),
    {"openai_key": LONG},
    {"env": [{"name": "DB_PASSWORD", "value": X}]},
    {"parameters": [{"ParameterKey": "DbPassword", "ParameterValue": X}]},
    {"headers": [["Authorization", f"Token {X}"]]},
    {"headers": {"Authorization": f"Token {X}"}, "note": f"sent {X}"},
    {"argv": ["login", "--password", X]},
    {"argv": ["mysql", f"-p{X}"]},
    {"command": "curl", "args": ["-u", f"ada:{X}"]},
    {"body": json.dumps({"argv": ["login", "--token", X]})},
    {"number": int(CARD)},
    {"users": [{"password": f"{X}-{n}"} for n in range(150)], "last": f"{X}-149"},
]
ORDINARY = [
    {"passenger": "Ada", "bypass": "cache", "compass": "north", "boarding_pass": "12A", "passport_country": "NZ"},
    {"max_tokens": 5, "page_token": "p2", "token_count": 9, "tokenizer": "bpe", "author": "Ada", "keyword": "k"},
    {"key": "PROJ-1", "sort_key": "name", "idempotency_key": "7f3a9c2e5b8d4f6a9c1e", "project_key": "PLATFORM"},
    {"order_id": CARD, "order": "4111" + "1111" * 2 + "1112", "amazon": "112-3456789-1234567"},
    {"at": 1700000000004, "micros": "1700000000000006", "time": "2026-01-02T03:04:05Z", "ratio": "0." + CARD},
    {"id": "123e4567-e89b-12d3-a456-426614174000", "commit": "9fceb02d0ae598e95dc970b74767f19372d61af8"},
    {"fields": ["name", "password", "email"], "env": [{"name": "REGION", "value": "eu"}]},
    {"argv": ["mkdir", "-p", "out"], "more": ["docker", "run", "-p", "80:80", "-u", "1000:1000", "image"]},
    "mkdir -p out && ssh -p 2222 host && date -u +%H:%M",
    "mysql -P 3306 -p shop; mkdir -pv out",
    "docker login --password-stdin registry --token-file /run/t",
    "passenger=Ada bypass=1 max_tokens=5 pass the salt",
    "Reset your password and ask for a new token today.",
    "SELECT password FROM users WHERE id = 7",
    "ssh://git@host.example:22/a.git https://a.example:8443/@ada?to=b@c.example",
    "<passenger>Ada</passenger> task-force-2026-planning-notes",
]


async def stored_arguments(gateway, value):
    arguments = value if isinstance(value, dict) else {"text": value}
    assert await gateway.outcome("save", arguments) == "success"
    return arguments, gateway.audit()[-1]


@pytest.fixture
async def gateway(start):
    return await start(tool("save", "POST", loop=False))


async def test_a_secret_in_any_common_form_is_not_stored(gateway, api):
    leaked = []
    for form in [*COMMANDS, *TEXTS, *STRUCTURES]:
        sent, record = await stored_arguments(gateway, form)
        assert api.received[-1].json == sent
        stored = json.dumps([record["arguments"], record["result"]])
        if "canary" in stored or CARD in stored or "[redacted]" not in json.dumps(record["arguments"]):
            leaked.append(form)
    assert leaked == []


async def test_the_rest_of_a_command_is_stored(gateway):
    for command in COMMANDS:
        _, record = await stored_arguments(gateway, command)
        assert record["arguments"]["text"].split()[-1] == command.split()[-1]


async def test_ordinary_values_are_stored_as_they_came(gateway):
    for value in ORDINARY:
        sent, record = await stored_arguments(gateway, value)
        assert record["arguments"] == sent


async def test_an_approver_sees_all_that_a_call_does(start):
    hold = {"id": "hold", "decision": "require_approval", "tools": ["run"]}
    gateway = await start(tool("run", "POST"), rules=[ALLOW_ALL, hold])
    token = "ghp" + "_" + LONG
    plain = {"commands": COMMANDS, "argv": ["sh", "--password", "; reboot"], "to": CARD}
    script = "".join(f"echo {n} {token};" for n in range(3000)) + "reboot"
    await gateway.error("run", {**plain, "script": script, "by": {token: "first", token + "2": "second"}})
    [shown] = (await gateway.admin("GET", "/approvals", who="approver")).json()["approvals"]
    assert list(shown["arguments"].pop("by").values()) == ["first", "second"]
    assert shown["arguments"] == {**plain, "script": script.replace(token, "[redacted]")}


ROWS = [{"n": n} for n in range(5000)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"note": f"use {X}", "rows": [*ROWS, {"password": X}, *ROWS]},
        {"note": f"use {X}", "script": "a " * 9000 + f"login --token {X} " + "a " * 9000},
        {"note": f"use {X}", "rows": ROWS, "more": ROWS, "login": {"code": X}},
        {"rows": [*ROWS, {"code": X}]},
        {"users": [{"password": X if n == 2500 else f"other-{n}"} for n in range(5000)]},
    ],
    ids=["field", "text", "marked", "marked-in-a-list", "among-many"],
)
async def test_a_secret_beyond_the_cut_is_not_stored_as_an_echo(start, api, arguments):
    marked = schema(code={"type": "string", "writeOnly": True})
    fields = schema(login=marked, **({"rows": {"type": "array", "items": marked}} if len(arguments) == 1 else {}))
    gateway = await start(tool("save", "POST", input_schema=fields))
    api.next("/save", {"said": f"took {X}"})
    assert await gateway.outcome("save", arguments) == "success"
    assert b"canary" not in gateway.stored_bytes()


@pytest.mark.parametrize(
    ("secret", "before", "named"),
    [
        (X, ["a token of thanks"] * 60, {"token": X}),
        (X, ["a token of thanks"] * 5000, {"token": X}),
        (X, [{"password": f"other-{n}"} for n in range(300)], {"password": X}),
        (X, [], {"credentials": {"user": "ada", "proof": X}}),
        (X, [], {"auth": X}),
        (X, [], {"passphrase": X}),
        ("canary", [], {"password": "canary"}),
        (f"{7**500}{X}", [], {"secret": f"{7**500}{X}"}),
    ],
    ids=["mentions", "many-mentions", "many-secrets", "nested", "auth", "passphrase", "short", "long"],
)
async def test_an_echo_is_not_stored_whatever_stands_before_its_secret(gateway, api, secret, before, named):
    arguments = {"note": f"use {secret}", "amount": 5, "rows": [*ROWS, *before, named]}
    for number, status in enumerate((200, 400)):
        api.next("/save", web.json_response({"said": f"took {secret}"}, status=status))
        await gateway.call("save", arguments, run=f"r{number}")
        assert gateway.audit()[-1]["arguments"]["amount"] == 5
    assert b"canary" not in gateway.stored_bytes()


async def test_a_long_call_that_only_speaks_of_tokens_and_keys_is_stored(gateway, api):
    api.next("/save", {"said": "saved"})
    rows = [{"key": n} for n in range(5000)]
    _, record = await stored_arguments(gateway, {"path": "/a.txt", "text": "a token of thanks. " * 500, "rows": rows})
    assert (record["arguments"]["path"], record["result"]) == ("/a.txt", {"said": "saved"})


async def test_a_cut_leaves_no_half_of_an_echo_or_of_a_long_token(start, api):
    gateway = await start(tool("save", "POST", loop=False), audit={"max_bytes": 256})
    api.always("/save", {})
    for offset in range(170, 210, 4):
        for secret in (LONG, "eyJ" + "canary" * 3 + "." + "canary" * 900 + ".c"):
            await gateway.call("save", {"text": " " * offset + secret + " " * 5000, "password": LONG})
    assert b"canary" not in gateway.stored_bytes()


async def test_a_hash_of_long_arguments_cannot_confirm_a_guess_at_their_password(gateway):
    records = [(await stored_arguments(gateway, {"text": "a" * 9000, "password": guess}))[1] for guess in "12"]
    assert records[0]["arguments_cut"] == records[1]["arguments_cut"]


async def test_what_is_stored_is_bounded_however_many_long_values_there_are(gateway):
    _, record = await stored_arguments(gateway, {f"{n}{'k' * 1000}": "v" * 1200 for n in range(100)})
    assert len(json.dumps(record["arguments"])) < 25_000


async def test_redact_keys_spare_the_own_fields_of_events_and_hide_what_agents_wrote(start):
    names = ["id", "status", "steps", "agent", "tool", "check", "finished", "arguments", "goal"]
    look = tool("look", input_schema=schema(id={"type": "string"}))
    held = {"id": "held", "decision": "require_approval", "tools": ["pay"]}
    pay = tool("pay", "POST", input_schema=schema(status={"type": "string"}))
    gateway = await start(look, pay, rules=[ALLOW_ALL, held], audit={"redact_keys": names})
    step = {"id": "first", "goal": f"Mind {X}", "tools": ["pay"], "check": {"tool": "look", "args": {"id": LONG}}}
    (await gateway.runs("POST", "", {"id": "r", "plan": [step]})).raise_for_status()
    assert await gateway.outcome("pay", {"status": X}, run="r") == "approval_required"
    (await gateway.runs("PATCH", "/r", {"status": "failed"})).raise_for_status()

    events = {event["action"]: event["detail"] for event in gateway.events()}
    assert events["run_ended"] == {"agent": "alice", "run_id": "r", "status": "failed"}
    [logged] = events["run_planned"]["steps"]
    assert (logged["id"], logged["check"]["tool"], logged["check"]["args"]) == ("first", "look", {"id": "[redacted]"})
    assert events["approval_requested"]["arguments"] == {"status": "[redacted]"}
    assert X not in json.dumps(events)
