"""The keys of callgate.yaml."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from callgate_gateway.config.address import DEFAULT_LISTEN, read_keys
from callgate_gateway.config.checks import ListenAddress, is_http, must, parse_url
from callgate_gateway.config.jwt import JwtSettings, Origin, Role
from callgate_gateway.config.network import ListenerTls, Proxy, UpstreamTls
from callgate_gateway.config.retention import Retention
from callgate_gateway.config.store import StoreSettings
from callgate_gateway.config.telemetry import TelemetrySettings, WebhookSettings
from callgate_gateway.config.upstream_auth import (
    CallerHeaders,
    TokenKeys,
    UpstreamAuth,
    check_credentials,
    check_token_key,
)
from callgate_gateway.core.network import Network
from callgate_gateway.core.prefer import MAX_WAIT_SECONDS
from callgate_registry.files import Problem
from callgate_registry.models import AnyCase, FileModel, OneOrMany, Seconds, SecondsOrZero, Section, parse_model
from callgate_registry.paths import PLACEHOLDER, foreign_placeholder
from callgate_registry.routes import as_text
from callgate_registry.settings import CallSettings, Marks


def _matching(pattern: str, advice: str) -> AfterValidator:
    return must(lambda value: re.fullmatch(pattern, value), advice)


def _is_base_url(value: str) -> bool:
    return is_http(value) and not parse_url(value).fragment


def _has_no_placeholder(value: str) -> bool:
    host_and_path = value.partition("?")[0].rpartition("@")[2]
    return not (PLACEHOLDER.search(host_and_path) or foreign_placeholder(host_and_path))


def _header_value(value: str) -> str:
    if hidden := re.search(r"[\x00-\x1f\x7f-\xa0\u2000-\u200b\u202f\ufeff]", value):
        raise ValueError(f"cannot hold a line break or other invisible character, and has U+{ord(hidden[0]):04X}")
    return value


def _command(value: Any) -> Any:
    if isinstance(value, str) and len(value.split()) != 1:
        raise ValueError("should be a list of the program and each argument, as in [a, b]; no shell reads it")
    return [value] if isinstance(value, str) else value


def _scalar_text(value: Any) -> Any:
    return as_text(value) if isinstance(value, int | float) else value


_NOT_HTTP = "should be a URL that starts with http:// or https://"
_UNFILLED = "holds a placeholder, which nothing fills; give the value, or ${NAME} for a variable"
_NO_BACKSPACE = must(lambda regex: "\b" not in regex.pattern, r"in double quotes \b is a backspace; use single quotes")
Name = Annotated[str, _matching(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}", "a name is 1 to 64 letters, digits, _ . @ or -")]
Text = Annotated[str, BeforeValidator(_scalar_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
HttpUrl = Annotated[str, must(_is_base_url, _NOT_HTTP)]
PathOrUrl = Annotated[
    str,
    must(bool, "should be the path of a file, or a URL"),
    must(lambda value: "://" not in value or _is_base_url(value), _NOT_HTTP),
]
UpstreamUrl = Annotated[HttpUrl, must(_has_no_placeholder, _UNFILLED)]
HeaderName = Annotated[str, _matching(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", "is not a header name")]
HeaderValue = Annotated[Text, AfterValidator(_header_value)]
Key = Annotated[Text, _matching(r"[!-~]+", "cannot be empty, or hold spaces or characters outside ASCII")]
Digest = Annotated[str, AnyCase, _matching(r"[0-9a-f]{64}", "should be 64 hex digits, as `callgate key` prints")]


class KeyHolder(Section):
    key: Annotated[tuple[Key, ...], OneOrMany] = Field((), repr=False)
    """The key itself, best read from the environment. A list lets keys overlap while you rotate them."""
    key_sha256: Annotated[tuple[Digest, ...], OneOrMany] = ()
    """The key's SHA-256 in hex, as `callgate key` prints it, or a list of them. This or `key` is required."""

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if not self.key and not self.key_sha256:
            raise ValueError("needs key or key_sha256; `callgate key` makes one")
        return self


class AgentSettings(KeyHolder):
    roles: tuple[str, ...] = ()
    """Names that policy can grant to."""


class OperatorSettings(KeyHolder):
    role: Annotated[Role, AnyCase]
    """An auditor reads; an approver also decides approvals; an admin does everything."""


class McpSettings(Section):
    command: Annotated[tuple[Text, ...], BeforeValidator(_command)] = ()
    """The program and its arguments, for a server that speaks over stdio."""
    cwd: Annotated[str, Field(min_length=1)] | None = None
    """The folder in which the command starts. By default the deployment's, which is also where a relative one is."""
    env: dict[str, Text] = Field({}, repr=False)
    """The command's environment. Beyond these it gets HOME, LOGNAME, PATH, SHELL, TERM, USER and proxy variables."""
    url: UpstreamUrl | None = None
    """The endpoint of a server that speaks Streamable HTTP, or the older HTTP+SSE."""
    startup_timeout: Seconds = 120
    """How long the server may take to start and list its tools. The gateway serves its other tools meanwhile."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either command or url")
        if self.url and self.env:
            raise ValueError("env is for a command; a url takes the upstream's headers")
        if self.url and self.cwd:
            raise ValueError("cwd is only for a command")
        return self


_ONLY_FOR_MCP = (
    *("repeat_prefix", "include_tools", "exclude_tools", "trust_hints"),
    *("session", "max_sessions", "session_idle", "roots"),
)


class UpstreamSettings(CallSettings, Marks):
    url: UpstreamUrl | None = None
    """The base URL of an HTTP service. An upstream needs either this or `mcp`."""
    headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    """Sent with every request. Agents never see them."""
    auth: UpstreamAuth | None = None
    """How the gateway gets an OAuth token for this upstream."""
    caller_headers: CallerHeaders = Field(default={})
    """Headers that tell the upstream who is calling, each a CEL expression. Agents cannot set them. An expression gives
    text, a number, a boolean or a list, which is joined with commas. Guard an optional claim with `has()`."""
    tls: UpstreamTls | None = None
    """Its own certificate authority, and a client certificate. The files are read again when they change."""
    proxy: Proxy | None = Field(default=None, repr=False)
    """An HTTP proxy's URL, which may hold a login, or `false` for none. By default the proxy variables decide. This
    setting also applies to loopback, and ignores `NO_PROXY`."""
    openapi: PathOrUrl | None = None
    """A Swagger or OpenAPI document, as a file or a URL. Each operation becomes a tool. Its servers are never used."""
    openapi_refresh: Seconds = 60
    """How often a document given by URL is read again."""
    operations: tuple[str, ...] | None = None
    """Import only the operations whose id matches one of these globs."""
    tags: tuple[str, ...] | None = None
    """Import only the operations with a tag that matches one of these globs."""
    mcp: McpSettings | None = None
    """An MCP server whose tools are imported. It takes either `command` or `url`."""
    prefix: Annotated[str, _matching(r"[A-Za-z0-9_-]{0,40}", "is up to 40 letters, digits, _ or -")] | None = None
    """Put before the name of each imported tool. By default, the upstream's name and `_`."""
    repeat_prefix: bool = True
    """With `false`, a name that already starts with the prefix does not get it again: `git_log`, not `git_git_log`."""
    include_tools: tuple[str, ...] | None = None
    """Import only these tools of an MCP server, as globs on the server's own names."""
    exclude_tools: tuple[str, ...] = ()
    """Leave out these tools of an MCP server, even if `include_tools` has them."""
    concurrency: int = Field(default=256, ge=1)
    """The most calls that one process has open to this upstream. One of several tools may take three quarters."""
    pin: bool = True
    """Hold back a new or changed tool, of an MCP server or a document given by URL, until an operator accepts it."""
    trust_hints: bool = True
    """Believe an MCP server's annotations. With `false`, each of its tools is a destructive write."""
    session: Annotated[Literal["agent", "run", "shared"], AnyCase] = "agent"
    """Who shares a session with an MCP server, and so its state: an agent's calls, a run's, or everyone's."""
    max_sessions: int = Field(default=32, ge=1)
    """The most sessions that one process keeps with an MCP server. Allow one for each agent whose state must last.

    Past it, a newcomer replaces the session that has been idle longest, or waits up to 5s for one. With `session: run`,
    one agent may take at most half.
    """
    session_idle: Seconds = 1800
    """How long a session that nobody uses is kept."""
    roots: bool | None = None
    """Pass clients' roots to a legacy MCP server. By default, unless it was given folders, which they would replace."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.openapi and not self.url:
            raise ValueError("openapi needs url, the service's whole base URL; a document never chooses where calls go")
        if not self.openapi and (self.operations is not None or self.tags is not None):
            raise ValueError("operations and tags are only for an upstream with openapi")
        if bool(self.url) == bool(self.mcp):
            raise ValueError("needs either url or mcp")
        if self.mcp and self.mcp.command and self.headers:
            raise ValueError("headers cannot reach a command; use mcp.env")
        if self.mcp and self.mcp.command and (self.tls or self.proxy is not None):
            raise ValueError("tls and proxy cannot reach a command; set its variables in mcp.env")
        for_others = self.model_fields_set & {"auth", "openapi"} or str(self.proxy).lower().startswith("https://")
        if self.tls and parse_url(self.address).scheme != "https" and not for_others:
            raise ValueError("tls needs a url that starts with https://")
        if self.mcp and self.idempotency_header:
            raise ValueError("idempotency_header is only for an HTTP upstream")
        for key in _ONLY_FOR_MCP:
            if key in self.model_fields_set and not self.mcp:
                raise ValueError(f"{key} is only for an MCP upstream")
        is_fetched = "://" in (self.openapi or "")
        if "pin" in self.model_fields_set and not (self.mcp or is_fetched):
            raise ValueError("pin is only for an MCP upstream or an OpenAPI document given by URL")
        if "openapi_refresh" in self.model_fields_set and not is_fetched:
            raise ValueError("openapi_refresh is only for an OpenAPI document given by URL")
        if self.prefix is not None and not self.imports:
            raise ValueError("prefix is only for an upstream whose tools are imported")
        check_credentials(self)
        return self

    @property
    def address(self) -> str:
        """The URL of either kind of upstream. Empty for a command."""
        return self.url or (self.mcp and self.mcp.url) or ""

    def network(self, name: str, folder: Path) -> Network:
        return Network(name, self.address, self.tls.files(folder) if self.tls else None, self.proxy)

    @property
    def imports(self) -> bool:
        return self.mcp is not None or self.openapi is not None


class AuditSettings(Section):
    database: Annotated[str, _matching(r"postgres(ql)?://\S*", "should start with postgresql://")] | None = Field(
        default=None, repr=False
    )
    """The PostgreSQL to which every replica ships its records. It needs `callgate[postgres]`. Add
    `?sslmode=verify-full` for TLS. Its login must be able to create tables."""
    redact_keys: tuple[str, ...] = ()
    """More names of arguments and result fields whose values are never stored."""
    redact_patterns: Annotated[tuple[Annotated[re.Pattern[str], _NO_BACKSPACE], ...], OneOrMany] = ()
    """Regular expressions for more text that is never stored."""
    max_bytes: int = Field(default=8192, ge=256)
    """Arguments or a result of more bytes than this are stored cut, with their size and hash."""
    retention: Retention | None = None
    """How long records are kept, as in `90d`. By default nothing is deleted. It applies to PostgreSQL and to each
    replica's copy. Under a day, it does not start on a much older log until you have pruned that by hand."""


class BackgroundSettings(FileModel):
    after: Seconds = 3
    """How long a call of a `background` tool is held open before it is answered `in_progress`."""
    max_calls: int = Field(default=100, ge=1)
    """The most background calls that one agent has running in one process. The next is `rate_limited`. They also
    count towards their upstream's `concurrency`."""


class ApprovalSettings(FileModel):
    pending_for: Seconds = 86_400
    """How long a request waits for a person."""
    valid_for: Seconds = 3_600
    """How long an approval can be used, or a rejection stands."""
    wait: SecondsOrZero = Field(default=0, le=MAX_WAIT_SECONDS)
    """How long a call is held open for the decision, unless it has `Prefer: wait`. Either may be up to 1h, and
    `Prefer: wait=0` turns waiting off for one call."""
    max_waiting: int = Field(default=10_000, ge=1)
    """The most requests that one process holds open for a decision or a result. A large call counts once more for
    each 16 KiB, and one agent may take three quarters of what the others leave. A waiting call holds no upstream
    slot, budget or idempotency key."""


class Settings(Section):
    listen: ListenAddress = DEFAULT_LISTEN
    """The host and port to serve on. A port alone is on 127.0.0.1."""
    public_url: Origin | None = None
    """The gateway's origin as browsers know it, for sign-in links. By default `jwt.public_url`, or `listen`."""
    tls: ListenerTls | None = None
    """Serve HTTPS with this certificate. It needs TLS 1.2 or later. Changing this key needs a restart."""
    tools: str = "tools"
    """The folder of tool definitions."""
    policies: str = "policies"
    """The folder of policy files. Here and in `tools`, `.yaml`, `.yml` and `.json` files are loaded at any depth.
    Hidden files, backups, docs, images and scripts are skipped, and any other file is an error."""
    state_dir: Annotated[str, Field(min_length=1)] = ".callgate"
    """The folder of the audit log and the embedded store. `CALLGATE_STATE_DIR` overrides it. A change needs a restart.
    To notice that state has moved, a start writes a hidden `.NAME.state` file beside the settings or a link that leads
    to them, so name that link in `-c`."""
    allowed_origins: tuple[HttpUrl, ...] = ()
    """Web origins, beside loopback ones, whose pages may use the MCP endpoint."""
    store: StoreSettings | None = None
    """The Redis that replicas share, as a URL or a mapping. Without it, state is kept in `state_dir`."""
    token_key: TokenKeys = Field(default=(), repr=False)
    """Encrypts stored OAuth tokens and undo snapshots. In a list the first encrypts and all decrypt. Make each with
    `openssl rand -hex 32`."""
    concurrency: int = Field(default=1024, ge=1)
    """The most calls that one process handles at once. More are refused, not queued. One of several agents may take
    three quarters of what the others leave."""
    linger: SecondsOrZero | None = None
    """How long a replica that is told to stop serves on, unready, for its load balancer to notice. 5s with a store."""
    audit: AuditSettings = AuditSettings()
    """What the audit log keeps, and where."""
    background: BackgroundSettings = BackgroundSettings()
    """Calls that go on after their caller has been answered."""
    approvals: ApprovalSettings = ApprovalSettings()
    """How long approvals last."""
    agents: dict[Name, AgentSettings] = Field(default={})
    """Who may call tools, by name."""
    operators: dict[Name, OperatorSettings] = Field(default={})
    """Who may review and operate the gateway, by name."""
    jwt: JwtSettings | None = None
    """An identity provider whose tokens are accepted beside keys."""
    upstreams: dict[Name, UpstreamSettings] = Field(default={})
    """The services and MCP servers behind the gateway, by name."""
    defaults: CallSettings = CallSettings()
    """Call settings for every tool."""
    telemetry: TelemetrySettings = TelemetrySettings()
    """The form of log lines, and where spans go."""
    webhooks: dict[Name, WebhookSettings] = Field(default={})
    """Who is told when something needs a person, by name."""

    @model_validator(mode="after")
    def _can_encrypt(self) -> Self:
        check_token_key(self)
        return self

    @property
    def linger_seconds(self) -> float:
        return (5 if self.store else 0) if self.linger is None else self.linger


def read_setting(path: Path, key: str, problems: list[Problem]) -> Settings:
    """Settings with only that key read."""
    return parse_model(Settings, *read_keys(path, (key,), problems), problems) or Settings()
