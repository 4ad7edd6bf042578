"""The `store` key of callgate.yaml."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, GetJsonSchemaHandler, model_validator
from pydantic_core import CoreSchema
from yarl import URL

from callgate_gateway.config.checks import Address, parse_url
from callgate_registry.models import Section


def _redis_url(value: str) -> str:
    url = parse_url(value)
    if url.scheme not in ("redis", "rediss") or not url.host or not re.fullmatch(r"/?[0-9]*", url.path):
        raise ValueError("should be a URL such as redis://127.0.0.1:6379/0, or rediss:// for TLS")
    if url.query_string or url.fragment:
        raise ValueError("takes no ? or #: percent-encode those in a password, and give options as keys beside url")
    return value


class StoreSettings(Section):
    url: Annotated[str, AfterValidator(_redis_url)] = Field(repr=False)
    """`redis://user:password@host:port/database`, or `rediss://` for TLS."""
    cluster: bool = False
    """The host is one node of a Redis Cluster, from which the others are learned. While one node is away, only its
    agents are refused and `/readyz` says `degraded`, unless that node holds the halts and pins."""
    sentinels: tuple[Address, ...] = ()
    """Sentinels to ask for the master, each as host:port. The URL's host is then the master's name."""
    sentinel_password: str | None = Field(default=None, repr=False)
    """The password of the Sentinels themselves."""
    ca_file: str | None = None
    """The certificate authority to trust for TLS, in place of the system's."""
    cert_file: str | None = None
    """A client certificate with its key, for a Redis that asks for one."""
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")] = "callgate"
    """Starts every key. Deployments that share a Redis need one each."""
    require_persistence: bool = True
    """Refuse a Redis with no append-only file. Turn it off only for a service that keeps data by other means."""

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        handler.resolve_ref_schema(schema)["type"] = ["object", "string"]
        return schema

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        url = URL(self.url)
        if self.cluster and self.sentinels:
            raise ValueError("takes cluster or sentinels, not both")
        if self.cluster and int(url.name or 0):
            raise ValueError("a cluster has only database 0; set prefix to share it")
        if self.sentinel_password and not self.sentinels:
            raise ValueError("sentinel_password needs sentinels")
        if (self.ca_file or self.cert_file) and url.scheme != "rediss":
            raise ValueError("ca_file and cert_file need a rediss:// URL")
        return self
