"""Finding secrets that nobody declared, by their shape or by what stands before them. Every search is linear."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, islice

from callgate_gateway.core.secret_names import STEMS, is_secret_name, is_service_key, is_words

Span = tuple[int, int]
IsSecret = Callable[[str], bool]

_PREFIXES = (
    r"cg_|gh[pousr]_|github_pat_|gl(?:pat|rt|dt)-|hf_|npm_|pypi-AgE|dckr_pat_|sk-|[sr]k_(?:live|test)_|whsec_|xai-|gsk_"
    r"|xox[abeprs]-|xapp-\d-|AIza|GOCSPX-|ya29\.|shp(?:at|ss|ca)_|do[opr]_v1_|hv[sb]\.|lin_api_|ntn_|glsa_|ATATT"
    r"|sq0(?:atp|csp)-|SG\.[\w-]{20,50}\.|AGE-SECRET-KEY-|\d{8,10}:AA"
)
TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?<![_-])eyJ[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]*)?"  # A JWT, whose end may have been cut off.
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    rf"|(?:{_PREFIXES})[\w-]{{20,}}"
    r"|(?<=[Bb]earer )[\w.~+/-]{16,}=*"
    r"|(?<=://)(?:[^\s/:@]{0,200}+:[^\s/?#\"]{1,500}|[\w-]{20,500}+)(?=@)"  # A login in a URL.
    r")"
)
_SHELL_WORD = r"""('[^']{1,500}+'|"[^"]{1,500}+"|[^\s|;&>]{1,500}+)"""
_READS_PASSWORD = r"(?:--password-stdin|--with-token|sudo -k?S|passwd --stdin|chpasswd)"
_OTHER_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[^-]+|-(?!----))*+(?:-----END [A-Z ]{0,25}-----)?)",
        r"://[^\s/:@]{0,200}+:(?!\d+[?#])([^\s/@]{1,500}+)@",  # The password alone, which is what gets echoed.
        r"hooks\.slack\.com/\w+/([\w/-]{20,})",
        r"/api/webhooks/\d+/([\w-]{20,})",
        r"jdbc:oracle:\w+:\w+/([^\s@]{1,100})@",
        rf"(?:echo|printf)(?: -[ne]+| ['\"]?%s(?:\\n)?['\"]?)? {_SHELL_WORD} ?\|[^|;&\n]{{0,200}}?{_READS_PASSWORD}",
        rf"{_READS_PASSWORD}[^|;&\n<]{{0,200}}+<<< ?{_SHELL_WORD}",
        rf"htpasswd -[a-zA-Z]{{0,5}}b[a-zA-Z]{{0,5}}(?: [^\s|;&>'\"]{{1,200}}+){{1,5}} {_SHELL_WORD}",
    )
]
_CARD = re.compile(r"[2-6](?<![\w.-].)\d{3}([ -]?)(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5})(?!\w|[.-]\d)")
_SHAPES = (TOKENS, *_OTHER_SHAPES, _CARD)
_ISSUER = re.compile(r"(?:4\d|5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[068]\d{12}")
_DOUBLED = str.maketrans("0123456789", "0246813579")

_QUOTED = r"""\\"(?P<escaped>(?:[^"\\]|\\[^"])*+)|"(?P<double>(?:[^"\\]|\\.)*+)|'(?P<single>(?:[^']|'')*+)"""
# Punctuation ends a bare value only where another field, or nothing, follows it.
_BARE = r"""(?P<bare>(?:[^\s"'\\&;,})<]|\\(?!["'])|[&;,})](?![\s"'&;,})\]]|$|[\w.-]{1,40}[=:])|<(?!/))++)"""
_VALUE = re.compile(rf"{_QUOTED}|(?P<nested>\{{[^}}]*+\}}?|\[[^\]]*+\]?)|{_BARE}")
_WORD_VALUE = re.compile(rf"{_QUOTED}|(?P<bare>[^\s\"']+)")
_LINE = re.compile(r"[|>][+-]?(?P<block>(?:\n[ \t]++.*)+)|(?P<line>[^\s\"'\\{\[][^\r\n]*)")
_AUTHORIZATION = re.compile(
    r"""(?:[A-Za-z][\w-]{1,20} )?(?P<credentials>(?:\w+=(?:"[^"]*+"|[^\s,"']++), ?)*+(?:\w+="[^"]*+"|[^\s"'\\]++))"""
)
_COOKIES = re.compile(r"""(?P<cookies>[^\s;"']++(?:; ?[^\s;="']++=[^\s;"']*+)*+)""")
_NAME_PART = re.compile(r"[\w-]{0,60}")
_AFTER_NAME = re.compile(
    r"""\\?["']?\]?[ \t]{0,40}+(?P<assigned>=>|:=|==?|:)[ \t]{0,40}+"""
    r"""|\\?["']?[\s,]{1,40}+\\?["']?[Vv]alue\\?["']? ?(?P<paired>[:=]) ?"""
    r"""|(?P<tag>(?: [^<>]{0,200}+)?>)(?:<!\[CDATA\[)?"""
    r"""|(?P<spaced> is:? |[ \t]{1,40}+|\()"""
)
_ELEMENT = re.compile(r"(?P<content>[^<]+)")
# Besides a shape or a stem, these are all that `spans` starts from.
_CLUES = _FLAG, _IDENTIFIED_BY, _VALUES = " -", "identified ", "values"
_IDENTIFIED = re.compile(r"identified (?:with \w+ )?by (?:password )?")
_INSERT = re.compile(r"\(([\w\s,`\"]{1,1000}+)\)\s*values\s*(?=\()")
_SQL_ITEM = re.compile(r"'(?:[^']|'')*+'?|[(),;]|[^\s'(),;]+")

# The flags that take a password in some programs, and something else in others.
_PASSWORD_FLAGS = {
    **dict.fromkeys(("mysql", "mysqldump", "mysqladmin", "mariadb", "7z"), r"-p(?=\S)"),
    **dict.fromkeys(("sshpass", "login", "mongo", "mongosh", "mongodump", "mongorestore"), r"-p\s*"),
    **dict.fromkeys(("sqlcmd", "bcp", "zip", "unzip", "mosquitto_pub", "mosquitto_sub"), r"-P\s*"),
    **dict.fromkeys(("ldapsearch", "ldapadd", "ldapmodify"), r"-w\s*"),
    "redis-cli": r"-a\s+",
    "curl": r"(?:-[a-zA-Z]{0,5}[uUb]|--(?:proxy-)?user(?=[\s=])|--oauth2-bearer)[\s=]*",
}
_FLAG_OF = {program: re.compile(flag) for program, flag in _PASSWORD_FLAGS.items()}
_PROGRAM = re.compile(rf"(?<![\w.-])(?:{'|'.join(_PASSWORD_FLAGS)})(?=\s)")
_COMMAND_PART = re.compile(rf"(?P<program>{_PROGRAM.pattern})|(?P<flag>(?<=\s)-)|[;|&](?=\s)|(?<!\\)\n")


class Finder:
    def __init__(self, is_secret: IsSecret = is_secret_name, more_names: Sequence[str] = ()) -> None:
        self._is_secret = is_secret
        self._stems = re.compile("|".join([STEMS, *(r"[_-]?".join(map(re.escape, name)) for name in more_names)]))
        self._clues = re.compile("|".join([self._stems.pattern, *_CLUES]))

    def suspects(self, texts: Collection[str]) -> Iterable[str]:
        """Those that may hold a secret, or a secret's name. One search for each shape rules it out of them all."""
        joined = "\n".join(texts)
        for shape in _SHAPES:
            if shape.search(joined):
                return texts
        return compress(texts, map(self._clues.search, map(str.lower if joined.isascii() else _lower, texts)))

    def spans(self, text: str) -> list[Span]:
        """Where the secrets are, in no order. Two may overlap."""
        spans: list[Span] = []
        if len(text) >= 12:
            spans += [found.span() for found in TOKENS.finditer(text)]
            spans += [_unquoted(found) for shape in _OTHER_SHAPES for found in shape.finditer(text)]
            spans += [found.span() for found in _CARD.finditer(text) if is_card_number(found[0])]
        lower = _lower(text)
        position = 0
        while stem := self._stems.search(lower, position):
            position, span = self.value_of_name(text, stem.start())
            if span:
                spans.append(span)
        if _FLAG in text and _PROGRAM.search(text):
            spans += _after_password_flags(text)
        if _IDENTIFIED_BY in lower:
            spans += filter(None, (_span(_VALUE, text, by.end()) for by in islice(_IDENTIFIED.finditer(lower), 200)))
        if _VALUES in lower:
            spans += self._inserted(text, lower)
        return spans

    def value_of_name(self, text: str, inside: int) -> tuple[int, Span | None]:
        """Reads the name around a position. Gives where to go on from, and its value if that is a secret."""
        end = max(inside + 1, _name_end(text, inside))
        after = _AFTER_NAME.match(text, end)
        if after is None:
            return end, None
        start = inside - _name_end(text[max(0, inside - 60) : inside][::-1], 0)
        name, span = text[start:end], None
        if self._is_secret(name):
            span = _named_value(text, name.lower(), start, after)
        elif after["assigned"] and name[-3:].lower() == "key":
            span = _span(_VALUE, text, after.end(), after.end() + 500)
            span = span if span and is_service_key(name, text[slice(*span)]) else None
        return (span[1] if span else end), span

    def in_words(self, words: Sequence[object], program: object = None) -> Iterator[tuple[int, int]]:
        """In the words of a command, each one that a flag makes secret: its index, and where the secret starts."""
        flag = _FLAG_OF.get(program.rpartition("/")[2]) if isinstance(program, str) else None
        for index, word in enumerate(words):
            if not isinstance(word, str):
                continue
            following = words[index + 1] if index + 1 < len(words) else None
            takes_next = isinstance(following, str) and not following.startswith("--")
            if not word.startswith("-"):
                flag = _FLAG_OF.get(word.rpartition("/")[2], flag)
            elif "=" not in word and self._is_secret(word):
                if takes_next:
                    yield index + 1, 0
            elif flag and (found := flag.match(word + " ")):
                if found.end() < len(word):
                    yield index, found.end()
                elif takes_next:
                    yield index + 1, 0

    def _inserted(self, text: str, lower: str) -> Iterator[Span]:
        """The values that an SQL INSERT gives to secret columns."""
        position = 0
        while insert := _INSERT.search(lower, position):
            secret = [self._is_secret(name.strip('`" \n')) for name in insert[1].split(",")]
            depth, column, position = 0, 0, insert.end()
            for item in _SQL_ITEM.finditer(text, position) if any(secret) else ():
                position = item.end()
                if item[0] in "()":
                    depth += 1 if item[0] == "(" else -1
                elif item[0] == ",":
                    column = column + (depth == 1) if depth else 0
                elif item[0] == ";" or depth <= 0:
                    break
                elif column < len(secret) and secret[column] and item[0].startswith("'"):
                    yield item.start() + 1, item.end() - item[0].endswith("'")


def is_card_number(text: str) -> bool:
    digits = text.replace(" ", "").replace("-", "")
    if not _ISSUER.fullmatch(digits):
        return False
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _lower(text: str) -> str:
    """With every character in its place. Only a dotted capital I would become two."""
    return text.replace("\u0130", "i").lower()


def _unquoted(found: re.Match[str]) -> Span:
    quoted = len(found[1]) > 2 and found[1][0] == found[1][-1] and found[1][0] in "'\""
    return found.start(1) + quoted, found.end(1) - quoted


def _name_end(text: str, position: int) -> int:
    found = _NAME_PART.match(text, position)
    return found.end() if found else position


def _named_value(text: str, name: str, start: int, after: re.Match[str]) -> Span | None:
    position, before = after.end(), text[max(0, start - 20) : start]
    if after["tag"] and re.search(r"<(?:\w+:)?$", before):
        return _span(_ELEMENT, text, position)
    if after["assigned"] or after["paired"]:
        unquoted = text[position : position + 1] not in "\"'\\"
        if unquoted and name.endswith(("authorization", "cookie")):
            return _span(_COOKIES if name.endswith("cookie") else _AUTHORIZATION, text, position)
        starts_line = after["assigned"] == ":" and not before.rpartition("\n")[2].strip()
        return (_span(_LINE, text, position) if starts_line else None) or _span(_VALUE, text, position)
    position = after.start() + 1 if after["tag"] else position
    if text.startswith(("-", "<", ">", "|", "&", ";"), position):
        return None
    if name.startswith("-") or text.startswith("'", position):
        return _span(_WORD_VALUE, text, position)
    # In prose, what follows `password` is mostly another word.
    span = _span(_WORD_VALUE, text, position, position + 500)
    word = text[slice(*span)].rstrip(".,;:)") if span else ""
    return span if len(word) >= 6 and any(map(str.isdigit, word)) and not is_words(word) else None


def _after_password_flags(text: str) -> Iterator[Span]:
    flag, position = None, 0
    while part := _COMMAND_PART.search(text, position):
        position = part.end()
        if not part["flag"]:
            flag = _FLAG_OF.get(part[0])
        elif flag and (found := flag.match(text, part.start())) and (span := _span(_WORD_VALUE, text, found.end())):
            position = span[1]
            yield span


def _span(pattern: re.Pattern[str], text: str, position: int, limit: int | None = None) -> Span | None:
    """That of the named group which matched, unless it is empty."""
    found = pattern.match(text, position, len(text) if limit is None else limit)
    return found.span(found.lastgroup) if found and found.lastgroup and found[found.lastgroup] else None
