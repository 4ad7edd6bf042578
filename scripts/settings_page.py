"""Writes docs/settings.md from the models that read a deployment's files: python -m scripts.settings_page"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from callgate_gateway.config.file_schemas import MODELS
from callgate_registry.models import FileModel, format_duration
from callgate_registry.settings import CallSettings

Schema = dict[str, Any]

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Written by `python -m scripts.settings_page` from the models' docstrings. Edit those, not this page. -->

Every key of [callgate.yaml](#callgateyaml), [tool files](#tool-files) and [policy files](#policy-files), and the
[call settings](#call-settings) that the first two share.

- Files are YAML 1.2 or JSON. An unknown or repeated key is an error.
- Paths are relative to `callgate.yaml`. Tools and policies are the `*.yaml`, `*.yml` and `*.json` files in their
  folders, at any depth. Hidden files are passed over.
- Most edits [apply while serving](policy.md#reload).

## Values

| Type | How to write it |
|---|---|
| List | `[reader, support]`, or one value alone, as in `roles: reader` |
| Boolean | `true`, `yes`, `on`, `false`, `no` or `off`. Where no boolean is expected, `no` and `on` are text. |
| Duration | Seconds, or amounts of `w`, `d`, `h`, `m`, `s` and `ms`, as in `1m30s`. Options take the same. |
| Command | The program and its arguments, as a list. No shell reads it. |

Quote text that starts with `!`, `*`, `@`, `%`, `{` or `[`, or that contains `: ` or ` #`. Inside `{}` or `[]`,
also quote text that contains a comma or a brace. Use single quotes for a regular expression.

A schema that you write is read strictly: a misspelt keyword or format is an error, and so is a keyword that does
not fit its type. Start your own keywords with `x-`.

### Variables

Only `callgate.yaml` reads variables. A variable's value is always text, never YAML.

| Form | Result |
|---|---|
| `${NAME}` | The value. It is an error if the variable is unset or blank. |
| `${NAME:-default}` | The value, or else the default, which may be empty |
| `${NAME?}` | As a whole value in an upstream's `mcp.env` or `headers`: the value, or else no such entry |
| `$${` | The text `${` |

### The environment file

Variables also come from `NAME=value` lines in `callgate.env`, beside `callgate.yaml`. For `-c prod.yaml` the file is
`prod.env`. The process's own variables win unless they are blank, and a running gateway reloads when the file changes.

The file only fills in `${NAME}`, so setting `CALLGATE_KEY` there has no effect. If you create it yourself, give it mode
0600 and add it to `.gitignore`.
"""
_HEADER = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
_CALL_SETTINGS = "[call settings](#call-settings)"
_WORDS = {"string": "text", "object": "mapping", "array": "list"}
_DURATION = ["string", "number"]


class Tables:
    """The keys of one kind of file."""

    def __init__(self, model: type[FileModel]) -> None:
        self._root = model.model_json_schema()

    def whole(self) -> list[str]:
        """One table, with nested keys as dotted paths."""
        return self._table(self._root, nested=True)

    def by_section(self) -> Iterator[str]:
        yield from self._table(self._root, nested=False)
        for key, field in self._root["properties"].items():
            if (inner := self._inner(field)) and inner[0]["title"] != "CallSettings":
                yield from ("", f"### `{key}{inner[1]}`", "", *self._table(inner[0], nested=True))

    def _table(self, model: Schema, *, nested: bool) -> list[str]:
        is_shared = model["title"] != "CallSettings" and CallSettings.model_fields.keys() <= model["properties"].keys()
        rows = self._rows(model, "", nested=nested, without=set(CallSettings.model_fields) if is_shared else set())
        return [*_HEADER, *rows, *(("", f"It also takes the {_CALL_SETTINGS}.") if is_shared else ())]

    def _rows(self, model: Schema, prefix: str, *, nested: bool, without: set[str]) -> Iterator[str]:
        for key, field in model["properties"].items():
            if key in without:
                continue
            if "description" not in field:
                raise ValueError(f"{model['title']}.{key} has no docstring")
            default = "required" if key in model.get("required", ()) else _default(field)
            meaning = " ".join(field["description"].split()).replace("|", "\\|")
            yield f"| `{prefix}{key}` | {self._type(field)} | {default} | {meaning} |"
            if nested and (inner := self._inner(field)):
                yield from self._rows(inner[0], f"{prefix}{key}{inner[1]}.", nested=True, without=set())

    def _resolve(self, schema: Schema) -> Schema:
        return self._root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _inner(self, field: Schema) -> tuple[Schema, str] | None:
        """The model that a key holds, and how its place is written."""
        schema = field.get("anyOf", [field])[0]
        for held, suffix in ((schema, ""), (schema.get("items"), "[]"), (schema.get("additionalProperties"), ".NAME")):
            if isinstance(held, dict) and "properties" in (model := self._resolve(held)):
                return model, suffix
        return None

    def _type(self, field: Schema) -> str:
        schema = self._resolve(field)
        kind = schema.get("type")
        if "anyOf" in schema:
            return " or ".join(self._type(each) for each in schema["anyOf"] if each.get("type") != "null")
        if "enum" in schema:
            return ", ".join(f"`{choice}`" for choice in schema["enum"])
        if schema.get("title") == "CallSettings":
            return _CALL_SETTINGS
        if kind == "array":
            item = self._resolve(schema["items"])
            return "list" if "properties" in item else f"list of {self._type(item)}"
        if kind == _DURATION:
            return "duration"
        if isinstance(kind, list):
            return " or ".join(_WORDS[each] for each in kind if each in _WORDS)
        return _WORDS.get(kind, kind) + _bounds(schema) if kind else "any"


def _bounds(schema: Schema) -> str:
    low, high = schema.get("minimum"), schema.get("maximum")
    return (f" from {low}" if low is not None else "") + (f" to {high:,}" if high is not None else "")


def _default(field: Schema) -> str:
    value = field.get("default")
    if value in (None, "", []) or isinstance(value, dict):
        return ""
    if field.get("type") == _DURATION:
        return f"`{format_duration(value)}`"
    if isinstance(value, list):
        return f"`[{', '.join(map(str, sorted(value)))}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def render() -> str:
    lines = [
        INTRODUCTION,
        *("## callgate.yaml", "", *Tables(MODELS["settings"]).by_section(), ""),
        *(
            "## Call settings",
            "",
            "`defaults`, an upstream and a tool may each set these. The nearest wins, key by key.",
        ),
        *("", *Tables(CallSettings).whole(), ""),
        *("## Tool files", "", "A file holds one [definition](tools.md#definitions) or a list.", ""),
        *(*Tables(MODELS["tools"]).whole(), ""),
        *("## Policy files", "", *Tables(MODELS["policy"]).by_section()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
