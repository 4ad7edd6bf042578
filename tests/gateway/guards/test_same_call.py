"""Calls that are spelt differently and do the same."""

import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool

OPTIONS = schema(fast={"default": False}, inner=schema(level={"default": 1}))


def pay(**more):
    return tool("pay", "POST", effect="irreversible", input_schema=schema(opt={**OPTIONS, **more}))


@pytest.mark.parametrize("more", [{}, {"default": {}}])
async def test_an_object_that_holds_only_defaults_makes_no_new_call(start, more):
    gateway = await start(pay(**more))
    same = [{}, {"opt": {}}, {"opt": {"fast": False}}, {"opt": {"inner": {"level": 1}}}]
    for amount, first in enumerate(same):
        outcomes = [await gateway.outcome("pay", {"amount": amount, **each}, run="r") for each in (first, *same)]
        assert outcomes == ["success"] + ["duplicate_call"] * 4
    assert await gateway.outcome("pay", {"amount": 0, "opt": {"fast": True}}, run="r") == "success"


async def test_unless_leaving_it_out_means_something_else(start):
    gateway = await start(pay(default={"fast": True}))
    calls = [{}, {"opt": {"fast": False}}, {"opt": {"fast": True}}]
    assert [await gateway.outcome("pay", each, run="r") for each in calls] == ["success", "success", "duplicate_call"]


async def test_an_approval_does_not_cover_an_object_that_the_approver_never_saw(start):
    gateway = await start(pay(), rules=[ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["pay"]}])
    await gateway.admin("POST", f"/approvals/{(await gateway.error('pay', {'amount': 7}))['approval_id']}/approve")
    assert await gateway.outcome("pay", {"amount": 7, "opt": {}}) == "approval_required"


async def test_arguments_that_make_the_same_request_are_the_same_irreversible_call(start):
    gateway = await start(tool("go", "POST", "/p/{id}/go", effect="irreversible"))
    outcomes = [await gateway.outcome("go", {"id": each}, run="r") for each in (5, "5", 6)]
    assert outcomes == ["success", "duplicate_call", "success"]
