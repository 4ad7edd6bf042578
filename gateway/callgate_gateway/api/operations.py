"""What operators can do. Each action checks the operator's role, and is recorded with their name."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from callgate_gateway.api import halt_warnings, stored_tokens
from callgate_gateway.api.approval_review import ApprovalWarning, NotRejected, Rejections, history_of, standing_of
from callgate_gateway.api.requests import malformed
from callgate_gateway.api.stored_tokens import RevokedToken, StoredToken
from callgate_gateway.auth.identity import Operator
from callgate_gateway.config.jwt import Role
from callgate_gateway.core import diffs
from callgate_gateway.core.call import Agent, Api
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable, conflict, not_found, shorten
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.approvals import MAX_REASON_CHARS, Approval, Status, already_decided
from callgate_gateway.runs.halts import Halt, HaltAnswer, Scope
from callgate_gateway.runs.undo_report import Asker, Report, RollbackRequest
from callgate_gateway.upstreams.pins import Change
from callgate_registry.nearest import did_you_mean
from callgate_registry.prefixes import prefixed

_ROLES: tuple[Role, ...] = ("auditor", "approver", "admin")
_REVOCATIONS_AT_ONCE = 16
_REJECTIONS_AT_ONCE = 25


def may(operator: Operator, needed: Role) -> bool:
    return _ROLES.index(operator.role) >= _ROLES.index(needed)


def check_reason(reason: str | None) -> None:
    if reason and len(reason) > MAX_REASON_CHARS:
        message = f"The reason has {len(reason):,} characters, and may have up to {MAX_REASON_CHARS:,}."
        raise malformed(message, "Shorten it and send it again.")


class Operations:
    def __init__(self, gateway: Gateway, operator: Operator) -> None:
        self._gateway = gateway
        self._operator = operator

    def arguments_of(self, approval: Approval) -> Any:
        """As this operator may see them."""
        return approval.for_approver if may(self._operator, "approver") else approval.arguments

    async def decide(
        self, approval_id: str, status: Status, reason: str | None, shown: str | None = None
    ) -> tuple[Approval, list[ApprovalWarning]]:
        """`shown` is the request's `state` as the operator saw it. The warnings say why an approved call cannot run."""
        await self._require("approver", "approve" if status == "approved" else "reject")
        check_reason(reason)
        seen, *warned = shown.split(",") if shown else [None]
        warnings = await self._warnings(approval_id) if status == "approved" else []
        if shown and (new := [each.message for each in warnings if each.code not in warned]):
            raise conflict(f"{approval_id} was not approved, as something has changed. {' '.join(new)}")
        try:
            return await self._decide(approval_id, status, reason, seen), warnings
        except Refused as refusal:
            if refusal.error.code is Code.NOT_FOUND:
                with suppress(Unavailable):
                    if (history := await history_of(self._gateway, approval_id)) and history.status == "used":
                        raise already_decided(approval_id, "used", history.decisions[0].operator) from None
            raise

    async def reject_many(self, ids: list[str], reason: str | None) -> Rejections:
        """Only those that are still pending: it takes back nobody's approval."""
        await self._require("approver", "reject")
        check_reason(reason)
        done, ids = Rejections(), list(dict.fromkeys(ids))
        for start in range(0, len(ids), _REJECTIONS_AT_ONCE):
            some = ids[start : start + _REJECTIONS_AT_ONCE]
            decisions = (self._decide(each, "rejected", reason, "pending") for each in some)
            for each, result in zip(some, await asyncio.gather(*decisions, return_exceptions=True), strict=True):
                if isinstance(result, Refused) and result.error.code in (Code.CONFLICT, Code.NOT_FOUND):
                    done.left.append(NotRejected(each, result.error.message))
                elif isinstance(result, BaseException):
                    raise result
                else:
                    done.rejected.append(each)
        return done

    async def _warnings(self, approval_id: str) -> list[ApprovalWarning]:
        approval = await self._gateway.inbox.get(approval_id)
        if approval is None or approval.status != "pending":
            return []
        return (await standing_of(self._gateway, [approval]))[0].warnings

    async def _decide(self, approval_id: str, status: Status, reason: str | None, seen: str | None) -> Approval:
        action = "approve" if status == "approved" else "reject"
        valid_for = self._gateway.snapshots.snapshot.deployment.settings.approvals.valid_for
        async with self._changing(action, id=approval_id):
            approval = await self._gateway.inbox.decide(
                approval_id, status, self._operator.name, reason, valid_for, seen
            )
        await self._record(action, **approval.to_json())
        return approval

    async def halt(self, scope: Scope, name: str | None, agent: str | None, reason: str | None) -> HaltAnswer:
        await self._require("admin", "halt")
        self._check_target(scope, name, agent)
        check_reason(reason)
        time, name = timestamp(self._gateway.clock.now()), None if scope == "all" else name
        halt = Halt(f"h_{os.urandom(4).hex()}", scope, name, agent, reason, self._operator.name, time)
        async with self._changing("halt", id=halt.id, scope=scope, name=name, agent=agent):
            standing = await self._gateway.halts.add(halt)
        if standing.id == halt.id:
            await self._record("halt", **msgspec.to_builtins(halt))
        warnings = await halt_warnings.on_halting(self._gateway, standing)
        return HaltAnswer(**msgspec.structs.asdict(standing), warnings=warnings)

    async def lift(self, halt_id: str) -> HaltAnswer:
        await self._require("admin", "resume")
        async with self._changing("resume", id=halt_id):
            halt = await self._gateway.halts.lift(halt_id)
        await self._record("resume", **msgspec.to_builtins(halt))
        return HaltAnswer(**msgspec.structs.asdict(halt), warnings=halt_warnings.on_lifting(self._gateway, halt))

    async def resume_run(self, agent: str, run_id: str, *, renew: bool) -> dict[str, Any]:
        await self._require("admin", "resume_run")
        detail = {"agent": agent, "run_id": run_id, "renewed": renew}
        async with self._changing("resume_run", **detail):
            await self._gateway.runs.resume(agent, run_id, renew=renew)
        await self._record("resume_run", **detail)
        with suppress(Unavailable):  # It is resumed all the same.
            if warning := await self.budget_warning(agent, run_id):
                return detail | {"warning": warning}
        return detail

    async def budget_warning(self, agent: str, run_id: str) -> str | None:
        """Why resuming this run would not get it far."""
        snapshot = self._gateway.snapshots.snapshot
        known = snapshot.deployment.keyring.agents.get(agent)
        limits = snapshot.limits_on(known or Agent(agent))
        rows = (await self._gateway.runs.status(agent, run_id, limits))["limits"]
        if not (spent := [row for row in rows if row.get("left") == 0 and "window" not in row]):
            return None
        lacks = " and ".join(f"no {row['measure']} left under {row['limit']}" for row in spent)
        return f"It has {lacks}. Unless that starts afresh, its calls will be refused and it may pause again."

    async def clear_run(self, agent: str, run_id: str) -> dict[str, Any]:
        await self._require("approver", "clear_run")
        detail = {"agent": agent, "run_id": run_id}
        async with self._changing("clear_run", **detail):
            await self._gateway.runs.clear(agent, run_id)
        await self._record("clear_run", **detail)
        return detail

    async def rollback_run(
        self, agent: str, run_id: str, *, to: str | None = None, dry_run: bool = False, skip: Collection[str] = ()
    ) -> Report:
        await self._require("admin", "rollback_run")
        asker, request = (
            Asker(agent, Api("http"), operator=self._operator.name),
            RollbackRequest(to=to, dry_run=dry_run, skip=list(skip)),
        )
        return await self._gateway.rollbacks.roll_back(asker, run_id, request)

    def _check_target(self, scope: Scope, name: str | None, agent: str | None) -> None:
        """A misspelt halt would stop nothing, just when someone is relying on it."""
        if (scope == "all") != (name in (None, "", "*")) or (scope == "run") != bool(agent):
            message = "The scope all takes no name, every other needs one, and run alone needs an agent."
            raise Refused(Error(Code.MALFORMED_REQUEST, message, "Correct the request and send it again."))
        snapshot = self._gateway.snapshots.snapshot
        kind, wanted = ("agent", agent) if scope == "run" else (scope, name)
        known: Mapping[str, Collection[str]] = {
            "agent": snapshot.deployment.keyring.agents,
            "tool": snapshot.tools,
            "upstream": snapshot.upstreams,
        }
        if wanted and kind in known and wanted not in known[kind] and not snapshot.may_have(kind, wanted):
            raise not_found(f'No {kind} is named "{wanted}".{did_you_mean(wanted, known[kind])}')

    async def stored_tokens(self, upstream: str | None, user: str | None) -> list[StoredToken]:
        return await stored_tokens.find(self._gateway.snapshots, upstream, user)

    async def revoke_tokens(self, upstream: str | None, user: str | None) -> list[RevokedToken]:
        """Those of an upstream, of a user, or of a user at an upstream."""
        await self._require("admin", "revoke_token")
        if upstream is None and user is None:
            message = "Name an upstream, a user, or both."
            raise Refused(Error(Code.MALFORMED_REQUEST, message, "Correct the request and send it again."))
        snapshots, turns = self._gateway.snapshots, asyncio.Semaphore(_REVOCATIONS_AT_ONCE)
        if not (found := await stored_tokens.find(snapshots, upstream, user)):
            raise not_found("No stored token matches.")

        async def revoke(token: StoredToken) -> RevokedToken:
            async with turns, self._changing("revoke_token", upstream=token.upstream, user=token.user):
                revoked = await stored_tokens.revoke(snapshots, token)
            await self._record("revoke_token", **msgspec.to_builtins(revoked))
            return revoked

        return await asyncio.gather(*map(revoke, found))

    def held_back(self) -> list[dict[str, Any]]:
        return [self._describe_change(change) for change in self._gateway.snapshots.snapshot.held_back]

    def review(self, change: Change, *, whole: bool = False) -> dict[str, Any]:
        """One of `held_back`, with each value that differs, and if asked both definitions. Slow for a large one."""
        pinned, offered = change.in_full()
        found = {"differences": list(diffs.differences(pinned, offered)) if pinned else []}
        wholes = dict(zip(("pinned", "offered"), change.whole(), strict=True)) if whole else {}
        return self._describe_change(change) | found | wholes

    def held_back_as(self, name: str | None) -> list[Change]:
        """Those with that name, upstream or digest. None gives them all."""
        held = self._gateway.snapshots.snapshot.held_back
        named = [each for each in held if name in (None, self._handle(each), each.name, each.upstream, each.digest)]
        if name is not None and not named:
            hint = did_you_mean(name, list(map(self._handle, held)))
            raise not_found(f'No change that is held back matches "{shorten(name)}".{hint}')
        return named

    async def unchecked_upstreams(self) -> list[dict[str, Any]]:
        """Those that have not listed their tools to this process, so that no one can say what they have changed."""
        snapshot, pins = self._gateway.snapshots.snapshot, self._gateway.snapshots.pins
        assert pins
        return [
            {
                "upstream": name,
                "problem": snapshot.deployment.secrets.elsewhere.text(upstream.problem or "it has not listed them yet"),
                "pinned": await pins.stored_names(name) if snapshot.deployment.settings.upstreams[name].pin else [],
            }
            for name, upstream in snapshot.upstreams.items()
            if upstream.settings.imports and not upstream.has_listed and upstream.imported() is None
        ]

    async def accept_tools(self, names: list[str] | None) -> list[dict[str, Any]]:
        """A name is a tool's, an upstream's, or the digest of one reviewed change. None accepts them all."""
        await self._require("admin", "accept_tool")
        snapshots = self._gateway.snapshots
        held = snapshots.snapshot.held_back
        known = await asyncio.to_thread(lambda: [(change, self._describe_change(change)) for change in held])
        handles = [(entry["tool"], change.name, change.upstream, change.digest) for change, entry in known]
        for name in names or ():
            if not any(name in each for each in handles):
                hint = did_you_mean(name, [each[0] for each in handles])
                raise not_found(f'No change that is held back matches "{name}".{hint}')
        chosen = [pair for pair, each in zip(known, handles, strict=True) if names is None or set(names) & set(each)]
        assert snapshots.pins
        accepted = []
        try:
            for change, entry in chosen:
                async with self._changing("accept_tool", tool=entry["tool"], digest=change.digest):
                    is_first = await snapshots.pins.accept(change)
                if is_first:
                    accepted.append(entry)
                    await self._record("accept_tool", **entry)
        finally:
            snapshots.rebuild()
        return accepted

    def _handle(self, change: Change) -> str:
        settings = self._gateway.snapshots.snapshot.deployment.settings.upstreams[change.upstream]
        prefix = f"{change.upstream}_" if settings.prefix is None else settings.prefix
        return change.handle(prefixed(prefix, change.name, repeat=settings.repeat_prefix))

    def _describe_change(self, change: Change) -> dict[str, Any]:
        old, new = (
            msgspec.json.format(msgspec.json.encode(entry, order="sorted")).decode().split("\n") if entry else []
            for entry in change.in_full()
        )
        return {
            "tool": self._handle(change),
            "upstream": change.upstream,
            "change": "changed" if change.pinned else "new",
            "digest": change.digest,
            "diff": diffs.unified(old, new, "pinned", "offered"),
        }

    async def _require(self, role: Role, action: str) -> None:
        if not may(self._operator, role):
            await self._record("refused", attempted=action)
            message = f"{self._operator.name} has the role {self._operator.role}, and this needs {role}."
            raise Refused(Error(Code.DENIED, message, "Ask an operator who has that role."))
        # A halt is let through: it only takes permission away, and its record is kept until it can be written.
        if self._gateway.audit.problem and action != "halt":
            raise Unavailable(self._gateway.audit.problem)

    @asynccontextmanager
    async def _changing(self, action: str, **detail: Any) -> AsyncIterator[None]:
        """A store that does not answer may still have taken the change, so the attempt is recorded."""
        try:
            yield
        except Unavailable as cause:
            await self._record("unconfirmed", attempted=action, **detail)
            message, advice = f"The change is not confirmed: {cause}.", "Check whether it was made, then send it again."
            raise Refused(Error(Code.GATEWAY_UNAVAILABLE, message, advice, Executed.UNKNOWN, True)) from None

    async def _record(self, action: str, **detail: Any) -> None:
        await self._gateway.events.record(action, self._operator.name, detail)
