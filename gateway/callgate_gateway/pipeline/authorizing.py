"""Getting a call its credentials before it is admitted, and saying why if it can have none."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import ceil

from msgspec.structs import replace

from callgate_gateway.config.upstream_auth import header_key
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused, SignInRequired, unavailable
from callgate_gateway.pipeline.chain import Chain
from callgate_gateway.policy.decision import decide
from callgate_gateway.upstreams.credentials import AUTHORIZATION, Credentials
from callgate_gateway.upstreams.credentials.errors import NotEntitled, NoToken, NotSignedIn
from callgate_gateway.upstreams.credentials.identity import Identity, digest_of
from callgate_registry.tool import Tool

LinkFor = Callable[[Call, str, str], Awaitable[str]]  # Takes the upstream's name and the user.


@dataclass(slots=True, repr=False)
class Credential:
    """What one call shows its upstream."""

    identity: Identity
    headers: dict[str, str]
    token: str | None = None
    refusal: Refused | None = None  # Why it has no token. Admission may find a better answer, such as a replay.


class Authorizer:
    link_for: LinkFor  # Set by whoever serves the page where users sign in.

    async def prepare(self, call: Call, chain: Chain, credentials: Credentials) -> tuple[Call, Credential]:
        tool, identity = chain.context.tool, credentials.identify(call.agent)
        headers = identity.headers | credentials.identities.call_headers(call.agent, tool, call.run_id)
        call, credential = (
            _as_user(_without(call, credentials.reserved), identity.principal),
            Credential(identity, headers),
        )
        if credentials.oauth is None:
            return call, credential
        try:
            if _is_denied(call, chain):
                raise Refused(unavailable("policy did not allow it when it arrived"))
            await self.fetch(call, tool, credentials, credential, tool.settings.timeout)
        except Refused as refusal:
            credential.refusal = refusal
        return call, credential

    async def fetch(
        self, call: Call, tool: Tool, credentials: Credentials, credential: Credential, seconds: float
    ) -> None:
        """Gives it a token, other than any that it has. Raises Refused or Unavailable."""
        assert credentials.oauth
        try:
            token = await credentials.oauth.token(credential.identity, rejected=credential.token, seconds=seconds)
        except NotSignedIn:
            link = await self.link_for(call, tool.upstream, credential.identity.user)
            raise Refused(_sign_in_first(call, tool.upstream, credential.identity.user, link)) from None
        except NoToken as failure:
            raise Refused(_no_token(call, tool.upstream, failure)) from None
        credential.token, credential.headers[AUTHORIZATION] = token, f"Bearer {token}"


def _is_denied(call: Call, chain: Chain) -> bool:
    """Whatever its run has done, which only the store knows."""
    policy = chain.context.policy
    if all(rule.when is None for rule in policy.rules) or call.method == "completion/complete":
        return False
    facts = policy.facts_for(chain.context.tool, call.arguments, call.started)
    rules = [rule for rule in policy.rules if rule.decision == "allow" or not (rule.when and rule.when.reads("run"))]
    hangs_on_run = any(rule.when and rule.when.reads("run") for rule in rules)
    return decide(rules, facts, partial=hangs_on_run).verdict == "deny"


def _without(call: Call, reserved: set[str]) -> Call:
    """No argument may set a header that the gateway does, in any spelling that a server could take for it."""
    if not (call.request and call.request.headers):
        return call
    headers = {name: value for name, value in call.request.headers.items() if header_key(name) not in reserved}
    return replace(call, request=replace(call.request, headers=headers))


def _as_user(call: Call, principal: str) -> Call:
    """One user's call is no replay or duplicate of another's, and cannot use their approval."""
    if not principal:
        return call
    return replace(
        call,
        principal=principal,
        fingerprint=digest_of(call.fingerprint, principal),
        approvable=tuple(digest_of(each, principal) for each in call.approvable),
        spellings=tuple(digest_of(each, principal) for each in call.spellings),
        key_digest=call.key_digest and digest_of(call.key_digest, principal),
    )


def _sign_in_first(call: Call, upstream: str, user: str, link: str) -> Error:
    words = f"Sign in to {upstream}, so that your agent can use it for you."
    return SignInRequired(
        Code.TOOL_ERROR,
        f"{call.tool_name} did not run: {user} must first sign in to {upstream}, at {link}",
        "Show the user that address, and do not open it yourself. When they have finished, send the same call again.",
        retryable=True,
        retry_after=30,
        detail={"elicitations": [{"mode": "url", "url": link, "message": words, "elicitationId": digest_of(link)}]},
    )


def _no_token(call: Call, upstream: str, failure: NoToken) -> Error:
    message = f"{call.tool_name} did not run: the gateway has no token for {upstream}, because {failure}."
    if not failure.transient:
        code = Code.DENIED if isinstance(failure, NotEntitled) else Code.UPSTREAM_FAILED
        return Error(code, message, "You cannot fix this. Tell the user, or continue without it.")
    advice = "Try again later, or continue without it."
    return Error(Code.UPSTREAM_FAILED, message, advice, retryable=True, retry_after=ceil(failure.retry_after or 1))
