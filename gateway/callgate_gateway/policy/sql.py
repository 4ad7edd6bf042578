"""What a query touches, when the database that will run it is not known."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase

from sqlglot import Dialect, exp
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from callgate_gateway.policy.functions import NUL_SYMBOL
from callgate_gateway.policy.inputs import Budget
from callgate_gateway.policy.sql_functions import NOT_FUNCTIONS, PURE

MAX_CHARS = 20_000
_SPARE_NODES = 500  # Beyond one for each token. More are made only in backtracking, which is slow.
_DIALECTS = [Dialect.get_or_raise(name) for name in ("postgres", "sqlite", "mysql")]
_ATTEMPT, _CHAR, _TOKEN, _NODE, _JOIN = 120, 0.25, 6, 9, 150  # As counted in steps.py.
_ROUGH_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--.*|/\*(?s:.*?)\*/|\w+|\S""")
_NAME = re.compile(r"[\w$]|[^\x00-\x7f]")
_ASCII_LOWER = str.maketrans(ascii_uppercase, ascii_lowercase)  # PostgreSQL folds no other letters.
_BUILT_IN_COLUMNS = ("key", "value", "ordinality", "type", "atom", "id", "parent", "fullkey", "path")  # Of json_each.
_KEYWORD_CALLS = ("all", "any", "some", "row", "array", "values")  # Which the parser may take for unknown functions.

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
    | ['"`\#\\{] | -- | /\* | // | \$(?![0-9]+\b) | [uU]&['"] | [@:$][\w$]++\((?=[^\s)'"`/-]{0,100}+[^\s)])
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
    tables: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()  # Those not known to be pure.
    is_one_read: bool = False
    fault: str | None = None  # Why it could not be read.
    steps: float = 0


def tables(query: str, pure: Iterable[str], budget: Budget, spelt: Collection[str]) -> list[str]:
    """SQLite ignores case even in quotes, so a name also comes in lower case, unless it is one of those `spelt`."""
    reading = _read_once(query, budget)
    if reading.fault:
        raise ValueError(f"the query {reading.fault}")
    _check_functions(reading, pure)
    budget.spend(len(reading.tables))
    return sorted(reading.tables | {name.lower() for name in reading.tables if name not in spelt})


def read_only(query: str, pure: Iterable[str], budget: Budget) -> bool:
    reading = _read_once(query, budget)
    if reading.is_one_read:
        _check_functions(reading, pure)
    return reading.is_one_read


def _check_functions(reading: Reading, pure: Iterable[str]) -> None:
    if unknown := reading.functions - {form for name in pure for form in (name, name.translate(_ASCII_LOWER))}:
        raise ValueError(f"the query calls {min(unknown)[:64]}, which is not known to be a pure function")


def _read_once(query: str, budget: Budget) -> Reading:
    if len(query) > MAX_CHARS:
        raise ValueError(f"the query is over {MAX_CHARS:,} characters")
    if query not in budget.known:
        budget.spend(len(query) * _CHAR)
        left = budget.limit - budget.spent
        reading = _read(query, left // 1000 * 1000)
        budget.spent += reading.steps if reading else left
        budget.known[query] = reading
    known: Reading | None = budget.known[query]
    if known is None:
        raise budget.refusal()
    return known


@lru_cache(maxsize=256)
def _read(query: str, most_steps: float) -> Reading | None:
    """None if it would take more steps."""
    if not _quoting_is_agreed(query):
        return Reading(fault="has text that databases read differently. Use plain '' and spaces, and no comments")
    words = _ROUGH_TOKEN.findall(query.lower())
    length = len(words)
    steps = words.count("join") * _JOIN  # The parser goes a level deeper at each.
    for dialect in _DIALECTS:
        if (steps := steps + _ATTEMPT + length * _TOKEN) > most_steps:
            return None
        parser = dialect.parser(max_nodes=min(int((most_steps - steps) / _NODE), length + _SPARE_NODES))
        try:
            tokens = dialect.tokenize(query)
            parsed = parser.parse(tokens, query)
        except SqlglotError:
            parsed = []
        except RecursionError:
            return Reading(fault="is nested too deeply", steps=most_steps)
        if parser._node_count > parser.max_nodes:
            return None
        steps += parser._node_count * _NODE
        statements = [each for each in parsed if each and not isinstance(each, exp.Semicolon)]
        if statements and all(isinstance(each, _READS + _WRITES) for each in statements):
            nodes = [node for statement in statements for node in statement.walk()]
            kinds = Counter(map(type, nodes))
            steps += kinds[exp.Table] * kinds[exp.CTE]  # Each table is looked for among the CTEs.
            return replace(_understand(statements, nodes, tokens), steps=steps) if steps <= most_steps else None
    return Reading(fault="could not be parsed as SQL", steps=steps)


def _understand(statements: list[exp.Expr], nodes: list[exp.Expr], tokens: list[Token]) -> Reading:
    if any(map(_is_opaque, nodes)):
        return Reading(fault="could not be parsed as SQL")
    if any(map(_reaches_further, nodes)):
        return Reading(fault="may change tables that it does not name")
    is_one_read = len(statements) == 1 and isinstance(statements[0], _READS)
    called = set(_calls(tokens, nodes))
    return Reading(
        frozenset(name for node in nodes for name in _table_names(node)),
        frozenset(called.union(_calls_as_fields(nodes, called)) - PURE),
        is_one_read and not any(isinstance(node, _EFFECTS) for node in nodes),
    )


def _calls(tokens: list[Token], nodes: list[exp.Expr]) -> Iterator[str]:
    """Found among the tokens, since the tree does not keep the name by which a function was called."""
    with_columns = {
        node.meta.get("start")
        for node in nodes
        if isinstance(node, exp.Identifier) and isinstance(node.parent, exp.TableAlias | exp.Table)
    }
    # A word such as `system` is a keyword in one place, and a function's name in another.
    unknown = {node.name.lower() for node in nodes if isinstance(node, exp.Anonymous)}
    keywords = NOT_FUNCTIONS - unknown.difference(_KEYWORD_CALLS)
    for index, token in enumerate(tokens[:-1]):
        if tokens[index + 1].token_type != TokenType.L_PAREN or token.start in with_columns:
            continue
        name = _token_name(token)
        if index > 1 and tokens[index - 1].token_type == TokenType.DOT:
            yield f"{_token_name(tokens[index - 2])}.{name}".removeprefix("pg_catalog.")
        elif token.token_type == TokenType.IDENTIFIER or (
            _NAME.search(name) and name.rpartition(" ")[2] not in keywords
        ):
            yield name


def _token_name(token: Token) -> str:
    return token.text if token.token_type == TokenType.IDENTIFIER else token.text.translate(_ASCII_LOWER)


def _calls_as_fields(nodes: list[exp.Expr], called: set[str]) -> Iterator[str]:
    """To PostgreSQL `(x).f` may mean `f(x)`, and so may `x.f` where x is a function in FROM."""
    columns: dict[str, set[str]] = {}
    for node in filter(_is_function_source, nodes):
        alias = node.args.get("alias")
        declared = {_part_name(each) for each in alias.columns} if alias else set()
        for name in [node.alias] if node.alias else called | {"btrim", "ltrim", "rtrim"}:
            own = {*declared, *_BUILT_IN_COLUMNS}
            columns[name.lower()] = own & columns.get(name.lower(), own)
    for node in nodes:
        if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier | exp.Column):
            if not isinstance(node.parent, exp.Lateral):  # There it is a table's name.
                yield _dotted(node.expression)[-1]
        elif isinstance(node, exp.Column) and node.table and not node.is_star:
            name, known = _part_name(node.this), columns.get(node.table.lower())
            if name == "nextval" or (known is not None and name not in known):  # Oracle has `sequence.nextval`.
                yield name


def _is_function_source(node: exp.Expr) -> bool:
    if isinstance(node, exp.Table | exp.Lateral):
        return not isinstance(node.this, exp.Identifier | exp.Query | exp.Values)
    return isinstance(node, exp.Unnest) and isinstance(node.parent, exp.From | exp.Join | exp.Subquery | exp.Table)


def _quoting_is_agreed(query: str) -> bool:
    bracketed = False
    for match in _QUOTING.finditer(query):
        if match["bracket"]:
            bracketed = True
        elif not match["agreed"] or (bracketed and "]" in match["agreed"]):  # To some, [ opens a quoted name.
            return False
    return not _CONTROL.search(query)


def _is_opaque(node: exp.Expr) -> bool:
    if isinstance(node, exp.Identifier) and isinstance(node.parent, exp.Alias | exp.TableAlias):
        return not node.quoted and _STATEMENT_WORD.fullmatch(node.name) is not None
    if isinstance(node, exp.Cast) and isinstance(node.parent, exp.Table | exp.Lateral):
        return True  # In FROM it takes the name of its type, which `_calls_as_fields` would miss.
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
        name = part.name if isinstance(part, exp.Anonymous) else part.sql_name().removeprefix("EXPLODING_")
        return f"{name.lower()}()"
    return part.name if part.args.get("quoted") else part.name.translate(_ASCII_LOWER)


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
