from callgate_registry.catalog import Origin, build_catalog
from callgate_registry.definition import VALID_NAME, Effect
from callgate_registry.files import Source
from callgate_registry.mcp_import import import_mcp
from callgate_registry.settings import CallSettings


def catalog(**listings):
    origins = {
        name: Origin(
            name, Source("callgate.yaml"), CallSettings(), False, f"{name}_", listing and import_mcp(name, listing)
        )
        for name, listing in listings.items()
    }
    return build_catalog([], origins, set())


def routes(built):
    return {name: (tool.upstream, tool.route.name) for name, tool in built.tools.items()}


def test_awkward_names_come_out_distinct_valid_and_stable():
    names = ["b_c", "x.y", "x_y", "n" * 69 + "1", "n" * 69 + "2"]
    listings = {"a": [{"name": name} for name in names], "a_b": [{"name": "c"}]}
    both = routes(catalog(**listings))
    assert sorted(both.values()) == sorted([("a", name) for name in names] + [("a_b", "c")])
    assert all(VALID_NAME.fullmatch(name) for name in both)
    assert routes(catalog(a_b=listings["a_b"], a=listings["a"][::-1])) == both
    assert routes(catalog(a=listings["a"], a_b=None)).items() < both.items()


def test_an_imported_tool_with_an_invalid_schema_is_set_aside_alone():
    built = catalog(fx=[{"name": "bad", "inputSchema": {"type": "objet"}}, {"name": "good"}])
    assert list(built.tools) == ["fx_good"]
    [problem] = built.problems
    assert problem.warning
    assert "bad is set aside: its input schema is invalid" in problem.message


def test_the_effect_follows_the_annotations():
    hints = {"a": {}, "b": {"readOnlyHint": True}, "c": {"idempotentHint": True, "destructiveHint": True}}
    tools = catalog(fx=[{"name": name, "annotations": hint} for name, hint in hints.items()]).tools.values()
    assert [(tool.effect, set(tool.labels)) for tool in tools] == [
        (Effect.WRITE, {"destructive"}),
        (Effect.READ, set()),
        (Effect.IDEMPOTENT, {"destructive"}),
    ]
