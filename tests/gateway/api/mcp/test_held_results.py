from callgate_gateway.api.mcp.held_calls import MAX_HELD_BYTES_PER_AGENT, HeldCalls, HeldResult


async def test_results_that_are_never_fetched_take_a_bounded_share_of_memory():
    held, large = HeldCalls(), HeldResult("alice", {}, MAX_HELD_BYTES_PER_AGENT // 2)
    first, _ = held.put(large), held.put(large)

    assert not held.has_room(large) and held.has_room(large._replace(agent="bob"))
    assert held.take("alice", first) is large and held.has_room(large)
    held.close()
