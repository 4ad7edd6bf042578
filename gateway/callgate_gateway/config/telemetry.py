"""The `telemetry` and `webhooks` sections of callgate.yaml."""

import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from yarl import URL

from callgate_registry.models import AnyCase, Section

LogFormat = Literal["text", "json"]
WebhookEvent = Literal["approval_requested", "circuit_opened", "run_paused", "reload_failed", "policy_loosened"]

SECRET_PREFIX = "whsec_"
_MIN_KEY_BYTES = 24
_MIN_TOKEN_CHARS = 16


def signing_key(secret: str) -> bytes:
    encoded = secret.removeprefix(SECRET_PREFIX).rstrip("=")
    with suppress(ValueError):
        if len(key := b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _MIN_KEY_BYTES:
            return key
    raise ValueError(f"should be {_MIN_KEY_BYTES} or more random bytes in base64; `openssl rand -base64 32` makes one")


def _signing_secret(value: str) -> str:
    signing_key(value)
    return value


def _endpoint(value: str) -> str:
    with suppress(ValueError):
        url = URL(value)
        if url.scheme in ("http", "https") and url.host and not re.search(r"[\s#]", value):
            return value
    raise ValueError("should be a URL that starts with http:// or https://, with no space or # in it")


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[!-~][ -~]*", value):
            raise ValueError("each needs a plain name, and a value of printable ASCII")
    return headers


Endpoint = Annotated[str, AfterValidator(_endpoint)]


class OtlpSettings(Section):
    url: Endpoint = Field(repr=False)
    """Where spans are sent, over OTLP/HTTP. A URL with no path gets /v1/traces."""
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = Field(default={}, repr=False)
    """Sent with every export."""
    service_name: str = Field(default="callgate", min_length=1)
    """The gateway's name in traces."""
    sample: float = Field(default=1, ge=0, le=1)
    """The share of calls with no trace of their own that get a span. Otherwise the caller's choice stands."""


class TelemetrySettings(Section):
    log_format: Annotated[LogFormat, AnyCase] = "text"
    """How the process writes its log lines."""
    otlp: OtlpSettings | None = None
    """Export a span for each call. It needs `callgate[otlp]`."""


class WebhookSettings(Section):
    url: Endpoint = Field(repr=False)
    """Where events are posted. It is treated as a secret."""
    secret: Annotated[
        tuple[Annotated[str, AfterValidator(_signing_secret)], ...],
        BeforeValidator(lambda value: value if value and isinstance(value, list) else [value]),
        WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
    ] = Field(repr=False)
    """The signing key: 24 or more bytes in base64, with or without `whsec_`. A list signs with each, for rotation."""
    events: tuple[WebhookEvent, ...] = get_args(WebhookEvent)
    """The events to send."""


def secret_parts(endpoint: str) -> Iterator[str]:
    """A receiver's URL is often its key. An error may quote it whole, or only from the path on."""
    url = URL(endpoint)
    yield from (endpoint, str(url), url.password or url.user or "")
    yield from (part for part in (*url.parts, *url.query.values()) if len(part) >= _MIN_TOKEN_CHARS)
