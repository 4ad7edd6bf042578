"""A service with prices, tools that read back and undo a change of one, and steps of a plan that use them."""

from urllib.parse import parse_qs, urlsplit

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool

_READ = {"tool": "get_price", "args": {"sku": "args.sku"}}
_SKU = {"type": "string"}

RULES = [ALLOW_ALL, ALLOW_BUILTIN]
TOOLS = [
    tool("get_price", input_schema=schema(["sku"], sku=_SKU), when_not_to_use="To change it.", loop=False),
    tool(
        "set_price",
        "PUT",
        input_schema=schema(["sku", "price"], sku=_SKU, price={"type": "integer"}),
        when_not_to_use="To read it.",
        before=_READ,
        verify=_READ | {"expect": "result.price == args.price", "within": 0},
        undo={"tool": "set_price", "args": {"sku": "args.sku", "price": "before.price"}},
    ),
    tool("announce", "POST", when_not_to_use="Before the price is set."),
]


def serve_prices(api):
    """Gives the prices, for the test to read and change."""
    prices = {"a": 1, "b": 2}

    def set_price(request):
        prices[request.json["sku"]] = request.json["price"]
        return {"saved": True}

    api.always("/get_price", lambda request: {"price": prices[parse_qs(urlsplit(request.target).query)["sku"][0]]})
    api.always("/set_price", set_price)
    return prices


def pricing(sku, price, **more):
    check = {"tool": "get_price", "args": {"sku": sku}, "expect": f"result.price == {price}"}
    return {"id": f"price-{sku}", "goal": f"Price {sku}.", "tools": ["set_price"], "check": check, **more}
