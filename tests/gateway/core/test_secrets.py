"""The gateway's own credentials stay out of replies, and ordinary values stay in."""

import json
from base64 import b64encode
from urllib.parse import quote

import pytest
from aiohttp import web

from tests.support.gateway import tool, write_deployment
from tests.support.mcp_server import stdio_command
from tests.support.server_process import server_process
from tests.support.waiting import until

TOKEN = "canary" + "7Qx9Lm2Vb8Zr4Tk1"
OTHER = {**tool("other"), "upstream": "other"}


def as_json(text, status=200):
    return web.Response(text=text, status=status, content_type="application/json")


def said(answer):
    return answer["result"] if answer["success"] else answer["error"]["detail"]


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    "names", [("X-Project-Key", "X-Company-Code"), ("X-Tenant", "X-Account"), ("X-Api-Key", "X-Password")]
)
async def test_a_short_value_is_not_cut_out_of_a_word_a_number_or_another_upstreams_reply(start, api, names, status):
    headers = dict(zip(names, ["PLATFORM", "10002000"], strict=True))
    upstreams = {"api": {"url": api.url, "headers": headers}, "other": {"url": api.url}}
    gateway = await start(tool("get"), OTHER, upstreams=upstreams)
    inside = {"issue": "PLATFORM-12", "words": "PLATFORMS X_PLATFORM", "n": 9100020001, "sum": 10002000.5}
    whole = {"project": "PLATFORM", "company": 10002000}
    for name, body in (("get", inside), ("other", whole)):
        api.next(f"/{name}", web.json_response(body, status=status))
        answer = await gateway.call(name, body)
        record = gateway.audit()[-1]
        assert (said(answer), record["arguments"]) == (body, body)
        assert (record["result"] if status == 200 else record["error"]["detail"]) == body
        assert not answer.get("notes")


async def test_a_projects_key_is_no_credential(start, api):
    headers = {"X-Project-Key": "PLATFORM", "X-Company-Code": "10002000", "X-Cost-Center-Code": "CC100200"}
    gateway = await start(tool("get"), upstreams={"api": {"url": api.url, "headers": headers}})
    body = {"project": "PLATFORM", "company": 10002000, "center": "CC100200"}
    api.next("/get", body)
    assert (await gateway.call("get"))["result"] == gateway.audit()[0]["result"] == body


@pytest.mark.parametrize(
    ("secret", "sent", "left"),
    [
        ("48291377", '{"n": 48291377, "exact": 1.10}', '{"n": "[redacted]", "exact": 1.10}'),
        ("48291377", r'["{\"n\": 48291377}"]', r'["{\"n\": \"[redacted]\"}"]'),
        ("4829137748291377", "[94829137748291377]", '["[redacted]"]'),
        ("swordfish", r'["a\\", "\"b\nswordfish."]', r'["a\\", "\"b\n[redacted]."]'),
        ("n0tAw0rd9z", r'["\n0tAw0rd9z", "n0tAw0rd9z"]', r'["\n0tAw0rd9z", "[redacted]"]'),
        (TOKEN, f'{{"x{TOKEN}y": "\\u0063{TOKEN[1:]}"}}', '{"x[redacted]y": "[redacted]"}'),
        ("48291377", "48291377", '"[redacted]"'),
        ("秘密の合言葉です", '["a", "\\u79d8密の合言葉です"]', '["a", "[redacted]"]'),
        ("k9/Zq+7w=x", '["k9%2fZq%2b7w%3dx"]', '["[redacted]"]'),
    ],
)
async def test_a_removal_leaves_valid_json_and_a_note(start, api, secret, sent, left):
    gateway = await start(tool("get"), upstreams={"api": {"url": f"{api.url}?api_key={quote(secret)}"}})
    api.next("/get", as_json(sent))
    answer = await gateway.post("get")
    assert left in answer.text
    assert answer.json()["result"] == json.loads(left)
    [note] = answer.json()["notes"]
    assert "[redacted]" in note


@pytest.mark.parametrize("header", ["Authorization", "X-Project-Key", "X-Functions-Code"])
async def test_a_real_credential_leaves_every_upstreams_results(start, api, header):
    upstreams = {"api": {"url": api.url, "headers": {header: TOKEN}}, "other": {"url": api.url}}
    gateway = await start(OTHER, upstreams=upstreams)
    api.next("/other", {"found": f"x{TOKEN}"})
    assert (await gateway.call("other"))["result"] == {"found": "x[redacted]"}


@pytest.mark.parametrize("status", [200, 404])
@pytest.mark.parametrize(
    ("url", "value"),
    [
        ("${CHAT}", "http://HOST/services/" + TOKEN),
        ("${CHAT}/v2", f"http://HOST/bot123:{TOKEN}"),
        ("${CHAT}", f"http://HOST/hook?k={TOKEN}"),
        ("${CHAT}", f"http://{TOKEN}:X@HOST"),
        ("http://HOST/bot${CHAT}", TOKEN),
        ("http://HOST/in/${CHAT}", "canary-word"),
        ("http://HOST/in/${CHAT}", f"T01/{TOKEN}"),
        ("http://HOST?k=${CHAT}", quote("canary/+7Qx9Lm2", safe="")),
        ("http://${CHAT}:longer-password@HOST", TOKEN),
    ],
)
async def test_a_variable_in_a_url_is_a_credential(start, api, monkeypatch, url, value, status):
    host = api.url.removeprefix("http://")
    monkeypatch.setenv("CHAT", value.replace("HOST", host))
    gateway = await start(tool("get", loop=False), upstreams={"api": {"url": url.replace("HOST", host)}})
    await gateway.call("get")
    target = api.received[0].target
    bare = TOKEN if TOKEN in value else value
    api.next(target.partition("?")[0], web.json_response({"at": target, "bare": f"bad {bare}"}, status=status))
    answer = await gateway.call("get")
    assert said(answer)["bare"] == "bad [redacted]"
    assert "canary" not in json.dumps(answer)
    assert b"canary" not in gateway.stored_bytes()


@pytest.mark.parametrize("url", ["${BASE}", "http://${HOST}/services/v1beta1"])
async def test_links_to_a_service_whose_address_is_a_variable_stay_usable(start, api, monkeypatch, url):
    monkeypatch.setenv("BASE", f"{api.url}/services/v1beta1")
    monkeypatch.setenv("HOST", api.url.removeprefix("http://"))
    gateway = await start(tool("get"), upstreams={"api": {"url": url}})
    body = {"next": f"{api.url}/services/v1beta1/get?page=2", "kind": "services"}
    api.next("/services/v1beta1/get", body)
    assert (await gateway.call("get"))["result"] == body


@pytest.mark.parametrize("password", ["", "X", "api_token"])
async def test_a_key_sent_as_a_basic_user_name_is_removed(start, api, password):
    login = b64encode(f"{TOKEN}:{password}".encode()).decode()
    gateway = await start(
        tool("get"), upstreams={"api": {"url": api.url, "headers": {"Authorization": f"Basic {login}"}}}
    )
    api.next("/get", web.json_response({"message": f"No such user {TOKEN}"}, status=401))
    assert said(await gateway.call("get")) == {"message": "No such user [redacted]"}
    assert b"canary" not in gateway.stored_bytes()


async def test_what_a_stdio_server_was_handed_does_not_reach_the_process_log(tmp_path):
    secrets = [f"canary{n}Qx9Lm2Vb8Zr4Tk1" for n in range(9)] + ["canary-word"]
    env = {
        "WORKSPACE": secrets[1],
        "HEADERS": json.dumps({"Authorization": f"Bearer {secrets[2]}"}),
        "SIGNING_KEY": f"first line of a key\n{secrets[3]}\n",
        "DATABASE": f"Server=db;Password={secrets[4]};",
        "HOOK": f"https://chat.example/in/{secrets[5]}",
        "PLAIN": "${SECOND}",
    }
    words = ["${FIRST}", "--header", f"X-Api-Key: {secrets[6]}", "-e", f"DB_PASS={secrets[7]}", secrets[8]]
    # The shell takes the extra words, so that the server need not know them.
    command = ["sh", "-c", f'shift {len(words)}; exec "$@"', "sh", *words, *stdio_command()]
    config = write_deployment(tmp_path, upstreams={"child": {"mcp": {"command": command, "env": env}}})
    async with server_process(config, env={"FIRST": secrets[0], "SECOND": secrets[9]}) as gateway:

        async def listed():
            return "child_log" in await gateway.tool_names()

        await until(listed)
        await gateway.call("child_log", {"text": " ".join(["handed", *secrets, "in all"])})
        await until(lambda: "in all" in gateway.output)
    assert "handed" + " [redacted]" * len(secrets) + " in all" in gateway.output


async def test_an_mcp_result_keeps_valid_json_inside_its_text(start):
    server = {"command": stdio_command(), "env": {"API_TOKEN": "48291377"}}
    gateway = await start(upstreams={"child": {"mcp": server}})

    async def listed():
        return "child_echo" in await gateway.tool_names()

    await until(listed)
    answer = await gateway.post("child_echo", {"text": '{"n": 48291377, "m": 948291377}'})
    assert r"{\"n\": \"[redacted]\", \"m\": 948291377}" in answer.text
    assert "[redacted]" in answer.json()["notes"][0]


async def test_a_servers_working_folder_is_no_password(start, tmp_path):
    gateway = await start(upstreams={"child": {"mcp": {"command": stdio_command(), "env": {"PWD": str(tmp_path)}}}})

    async def listed():
        return "child_echo" in await gateway.tool_names()

    await until(listed)
    assert f"{tmp_path}/a.txt" in (await gateway.post("child_echo", {"text": f"{tmp_path}/a.txt"})).text


@pytest.mark.parametrize(("header", "value"), [("Authorization", "Bearer swordfs"), ("X-Api-Key", "4821937")])
async def test_a_short_credential_leaves_its_own_upstreams_results_where_it_stands_alone(start, api, header, value):
    headers = {header: value, "Cookie": "session=k7Qx9Lm2; theme=light", "X-Auth": "none"}
    gateway = await start(
        tool("get"), OTHER, upstreams={"api": {"url": api.url, "headers": headers}, "other": {"url": api.url}}
    )
    secret = value.split()[-1]
    body = {"sent": f"got {secret}", "longer": f"9{secret}", "theme": "light", "errors": "none"}
    api.next("/get", body)
    api.next("/other", body)
    assert (await gateway.call("get"))["result"] == body | {"sent": "got [redacted]"}
    assert (await gateway.call("other"))["result"] == body
