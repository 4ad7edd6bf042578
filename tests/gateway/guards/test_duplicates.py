from tests.support.gateway import bearer, tool
from tests.support.http_service import DROP


async def test_an_sdks_blind_resend_of_a_write_is_refused_for_a_minute(start, api, clock):
    gateway = await start(tool("pay", "POST"))

    async def pay(amount):
        response = await gateway.http.post("/proxy/api/pay", json={"amount": amount}, headers=bearer("alice"))
        return response.headers.get("Callgate-Error")

    assert [await pay(5), await pay(5)] == [None, None]
    api.next("/pay", DROP)
    assert [await pay(5), await pay(5), await pay(6)] == ["upstream_failed", "duplicate_call", None]
    clock.advance(61)
    assert await pay(5) is None
