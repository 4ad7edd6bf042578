"""callgate schema"""

from typing import Annotated, Literal

import typer

from callgate_gateway.cli.options import UnreadConfig
from callgate_gateway.cli.output import print_json


def schema(
    kind: Annotated[Literal["settings", "tools", "policy"], typer.Argument(help="The type of file.")],
    config: UnreadConfig = None,
    json: Annotated[bool, typer.Option("--json", help="A schema is always JSON.")] = True,
) -> None:
    """Print the JSON Schema of a type of file, for an editor's completion."""
    from callgate_gateway.config.file_schemas import file_schema

    print_json(file_schema(kind))
