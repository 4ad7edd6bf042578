"""What a query touches, when the database that will run it is not known."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from gateway.policy.functions import NUL_SYMBOL

MAX_CHARS = 20_000
_MAX_NODES = 4_000  # Counts those of abandoned attempts too, so it bounds backtracking.
_DIALECTS = ("postgres", "sqlite", "mysql")

# Quotes and comments that end at the same place in every dialect, or else the start of something that does not.
_QUOTING = re.compile(
    r"""(?P<agreed>
        (?<![qQ]) (?!'''[^']) '(?:[^'\\]|''|\\(?!'))*+'
      | (?!\"\"\") "(?:[^"\\]|""|\\(?!"))*+"
      | `(?:[\w .]|-(?!-))+`
      | --(?:[ \t][^\r\n\v\f\x85\u2028\u2029\\]*)?(?:\r?\n|\Z)
      | /\*(?![!+]|[mM]!)(?:(?!/\*|\*/).)*+\*/
    )
    | (?P<bracket>\[)
    | ['"`\#\\{] | -- | /\* | // | \$(?![0-9]+\b) | [uU]&['"] | [@:$][\w$]++\((?=[^\s)'"`/-]*+['"`/-])
    | [^\S \t\r\n\f] | \ufeff                                          # A space to some, part of a name to others.
    | \b(?!(?:0[xX][0-9a-fA-F]+|[0-9_]+(?:[eE][0-9]*)?)\b)[0-9]        # `0x1from` is one word, or two.
    | \b[iI][nN]\s*+(?:\[|/\*|--)                                      # `IN [t]` is a list, or a table.
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTROL = re.compile(rf"[\x00-\x08\x0e-\x1f{NUL_SYMBOL}]")
_READS = (exp.Query, exp.Values)
_WRITES = (exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Create, exp.Drop, exp.Alter, exp.TruncateTable)
_TABLE_KINDS = ("TABLE", "VIEW", "INDEX", "COLUMN", "CONSTRAINT")  # A schema or a function stands for tables unnamed.
_NAMES_A_TABLE = ("only", "table", "identifier")  # `FROM ONLY (t)` is parsed as a call.
_EFFECTS = (*_WRITES, exp.DML, exp.Into, exp.Lock, exp.WithTableHint, exp.NextValueFor, exp.PropertyEQ)
# SQL Server needs no semicolon, so to it `SELECT 1 DELETE FROM t` is two statements, not a column's alias.
_STATEMENT_WORD = re.compile(
    "alter|backup|begin|checkpoint|commit|create|dbcc|delete|deny|drop|exec|execute|grant|insert|kill|merge"
    "|reconfigure|restore|revert|revoke|rollback|set|setuser|shutdown|truncate|update|use|waitfor",
    re.IGNORECASE,
)

logging.getLogger("sqlglot").disabled = True  # Its warnings quote the query.


@dataclass(frozen=True)
class Reading:
    tables: tuple[str, ...] = ()
    read_only: bool = False
    fault: str | None = None  # Why it could not be read.


def read(query: str) -> Reading:
    return Reading(fault=f"is over {MAX_CHARS} characters") if len(query) > MAX_CHARS else _read(query)


@lru_cache(maxsize=256)  # Several conditions usually ask about one query.
def _read(query: str) -> Reading:
    if not _quoting_is_agreed(query):
        return Reading(fault="has text that databases read differently. Use plain '' and spaces, and no comments")
    statements = next(filter(None, (_parse(query, dialect) for dialect in _DIALECTS)), None)
    nodes = [node for statement in statements or () for node in statement.walk()]
    if not statements or any(map(_is_opaque, nodes)):
        return Reading(fault="could not be parsed as SQL")
    if any(map(_reaches_further, nodes)):
        return Reading(fault="may change tables that it does not name")
    tables = {name.lower() for node in nodes for name in _table_names(node)}
    is_one_read = len(statements) == 1 and isinstance(statements[0], _READS)
    return Reading(tuple(sorted(tables)), is_one_read and not any(isinstance(node, _EFFECTS) for node in nodes))


def _quoting_is_agreed(query: str) -> bool:
    bracketed = False
    for match in _QUOTING.finditer(query):
        if match["bracket"]:
            bracketed = True
        elif not match["agreed"] or (bracketed and "]" in match["agreed"]):  # To some, [ opens a quoted name.
            return False
    return not _CONTROL.search(query)


def _parse(query: str, dialect: str) -> list[exp.Expr] | None:
    try:
        parsed = sqlglot.parse(query, read=dialect, max_nodes=_MAX_NODES)
    except (SqlglotError, RecursionError):
        return None
    statements = [each for each in parsed if each and not isinstance(each, exp.Semicolon)]
    return statements if all(isinstance(each, _READS + _WRITES) for each in statements) else None


def _is_opaque(node: exp.Expr) -> bool:
    if isinstance(node, exp.Identifier) and isinstance(node.parent, exp.Alias | exp.TableAlias):
        return not node.quoted and _STATEMENT_WORD.fullmatch(node.name) is not None
    if isinstance(node, exp.Table):
        is_disguised = isinstance(node.this, exp.Anonymous) and node.this.name.lower() in _NAMES_A_TABLE
        return is_disguised or isinstance(node.this, exp.Placeholder | exp.Parameter)
    if isinstance(node, exp.CTE):
        return not isinstance(node.this, _READS + _WRITES)
    return isinstance(node, exp.Command)


def _reaches_further(node: exp.Expr) -> bool:
    if isinstance(node, exp.TruncateTable):
        return node.text("option").upper() == "CASCADE" or bool(node.args.get("is_database"))
    if isinstance(node, exp.Create | exp.Drop | exp.Alter):
        return node.kind not in _TABLE_KINDS or bool(node.args.get("cascade"))
    return False


def _table_names(node: exp.Expr) -> Iterator[str]:
    """A qualified name comes bare too: a list of forbidden tables needs the one, and of permitted ones the other."""
    if isinstance(node, exp.In) and (field := node.args.get("field")):
        parts = _dotted(field)  # SQLite's `x IN table`.
    elif isinstance(node, exp.Lateral) and not isinstance(node.this, exp.Query | exp.Values | exp.Unnest):
        parts = _dotted(node.this)
    elif isinstance(node, exp.Table) and not _names_a_cte(node):
        parts = [_part_name(part) for part in node.parts] or ["()"]
    else:
        return
    yield ".".join(parts)
    yield parts[-1].rpartition(".")[2]


def _dotted(name: exp.Expr) -> list[str]:
    if isinstance(name, exp.Dot):
        return _dotted(name.this) + _dotted(name.expression)
    return [_part_name(part) for part in (name.parts if isinstance(name, exp.Column) else [name])]


def _part_name(part: exp.Expr) -> str:
    if isinstance(part, exp.Func):
        return f"{part.name if isinstance(part, exp.Anonymous) else part.sql_name().removeprefix('EXPLODING_')}()"
    return part.name


def _names_a_cte(table: exp.Table) -> bool:
    """Only where every dialect would say so. The target of a write is always a table."""
    name = table.this
    if table.db or not isinstance(name, exp.Identifier) or not isinstance(table.parent, exp.From | exp.Join):
        return False
    return any(
        (cte.alias, cte.args["alias"].this.args.get("quoted")) == (name.name, name.quoted)
        for cte in _visible_ctes(table)
    )


def _visible_ctes(node: exp.Expr) -> Iterator[exp.CTE]:
    while parent := node.parent:
        if isinstance(parent, exp.With):
            yield from parent.expressions[: node.index or 0]
        elif (clause := parent.args.get("with_")) and clause is not node:
            yield from clause.expressions
        recurs = isinstance(parent, exp.Union) and node is parent.expression
        if recurs and isinstance(cte := parent.parent, exp.CTE) and cte.parent and cte.parent.args.get("recursive"):
            yield cte
        node = parent
