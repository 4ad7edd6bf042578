"""The `telemetry` and `webhooks` sections of callgate.yaml."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema

from callgate_gateway.config.checks import is_http, must
from callgate_registry.models import AnyCase, Section

LogFormat = Literal["text", "json"]
WebhookEvent = Literal["approval_requested", "circuit_opened", "run_paused", "reload_failed", "policy_loosened"]

SECRET_PREFIX = "whsec_"
_MIN_KEY_BYTES = 24


def signing_key(secret: str) -> bytes:
    encoded = secret.removeprefix(SECRET_PREFIX).rstrip("=")
    with suppress(ValueError):
        if len(key := b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _MIN_KEY_BYTES:
            return key
    raise ValueError(f"should be {_MIN_KEY_BYTES} or more random bytes in base64; `openssl rand -base64 32` makes one")


def _are_plain(headers: dict[str, str]) -> bool:
    names_fit = all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in headers)
    return names_fit and all(re.fullmatch(r"[!-~][ -~]*", value) for value in headers.values())


_NOT_AN_ENDPOINT = "should be a URL that starts with http:// or https://, with no space or # in it"
Endpoint = Annotated[str, must(lambda value: is_http(value) and not re.search(r"[\s#]", value), _NOT_AN_ENDPOINT)]
Headers = Annotated[dict[str, str], must(_are_plain, "each needs a plain name, and a value of printable ASCII")]


class OtlpSettings(Section):
    url: Endpoint = Field(repr=False)
    """Where spans are sent, over OTLP/HTTP. A URL with no path gets /v1/traces."""
    headers: Headers = Field(default={}, repr=False)
    """Sent with every export."""
    service_name: str = Field(default="callgate", min_length=1)
    """The gateway's name in traces."""
    sample: float = Field(default=1, ge=0, le=1)
    """The share of calls with no trace of their own that get a span. Otherwise the caller's choice stands."""


class TelemetrySettings(Section):
    log_format: Annotated[LogFormat, AnyCase] = "text"
    """How the process writes its log lines. A JSON line has `time`, `level`, `logger`, `pid`, `message` and perhaps
    `exception`."""
    otlp: OtlpSettings | None = None
    """Export a span for each call. It needs `callgate[otlp]`. OpenTelemetry's `OTEL_*` variables for certificates,
    compression, batching and resource attributes apply. Spans are dropped while the collector is down."""


class WebhookSettings(Section):
    url: Endpoint = Field(repr=False)
    """Where events are posted. It is treated as a secret. Any answer but a 2xx within 15s is retried, except a 410.
    Redirects are not followed."""
    secret: Annotated[
        tuple[Annotated[str, must(signing_key)], ...],
        BeforeValidator(lambda value: value if value and isinstance(value, list) else [value]),
        WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
    ] = Field(repr=False)
    """The signing key: 24 or more bytes in base64, with or without `whsec_`. A list signs with each, for rotation."""
    events: tuple[WebhookEvent, ...] = get_args(WebhookEvent)
    """The events to send. In `data`, `approval_requested` has the request without its arguments; `circuit_opened` has
    `tool`, `upstream`, `agent` and `failures`; `run_paused` has `agent`, `run_id` and `reason`; `reload_failed` has
    `serving` and `problems`; and `policy_loosened` has `version`, `replaces` and `changes`. Each process reports its
    own circuits and reloads."""
