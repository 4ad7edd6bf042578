"""The functions that conditions can call.

A tool reads its arguments with a parser of its own. Where that could differ from the reading here, a function raises
ValueError, since false would be the unsafe answer in a deny or under `!`. The agent sees the message.
"""

import re
from ipaddress import IPv4Address, IPv6Address

NUL_SYMBOL = "\N{SYMBOL FOR NULL}"

_UNSURE_PATH = re.compile(rf"[\x00-\x1f\x7f\\{NUL_SYMBOL}]|%[0-9a-fA-Fu][0-9a-fA-F]|\s\Z")
_URL = re.compile(
    rf"""(?:https?|wss?|ftp)://
    (?:[\w.~%:+-]*@)?
    (?: \[(?P<ipv6>[0-9a-f:.]+)\] | (?P<name>[\w-]+(?:\.[\w-]+)*)\.? )
    (?::[0-9]{{0,5}})?
    (?: (?:/|[?\#](?![^/]*@)) [^\x00-\x1f\x7f\\{NUL_SYMBOL}]* )?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_ENDS_IN_NUMBER = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)\Z")


def path_within(path: str, root: str) -> bool:
    within = _segments(root, "root")
    return _segments(path, "path")[: len(within)] == within


def _segments(path: str, what: str) -> list[str]:
    if not path.startswith("/"):
        raise ValueError(f"the {what} should be absolute, starting with /")
    if _UNSURE_PATH.search(path):
        raise ValueError(f"the {what} cannot hold a backslash, %-escape or control character, or end in a space")
    segments = [segment for segment in path.split("/") if segment not in ("", ".")]
    if ".." in segments:  # After a symlink, it leads to the parent of the link's target.
        raise ValueError(f"the {what} cannot hold .. as a segment")
    return segments


def url_host(url: str) -> str:
    match = _URL.fullmatch(url)
    if match is None:
        raise ValueError("the URL should be whole and plain, such as https://example.com/path, with its host in ASCII")
    host = (match["ipv6"] or match["name"]).lower()
    try:
        if match["ipv6"]:
            address = IPv6Address(host)
            return str(address.ipv4_mapped or address)
        # Resolvers also take 2130706433, 0x7f.1 and 0177.0.0.1 for addresses.
        return str(IPv4Address(host)) if _ENDS_IN_NUMBER.search(host) else host
    except ValueError:
        raise ValueError("the URL's IP address should be in its usual form, such as 192.0.2.1") from None
