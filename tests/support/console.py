"""Using the console over plain HTTP."""

import html
import re
from urllib.parse import parse_qs, urlsplit


async def form_token(web):
    return re.search(r'name="form_token" value="(\w+)"', (await web.get("/console/changes")).text)[1]


async def submit(web, path, headers=None, **fields):
    return await web.post(path, data={"form_token": await form_token(web), **fields}, headers=headers)


def kind_of(address):
    parts = urlsplit(address)
    path = re.sub(r"/\w*\d\w*$", "/ID", parts.path.removeprefix("/console"))
    return path, frozenset(parse_qs(parts.query))


async def walk(web):
    """One address of each kind that links lead to, with its page."""
    pages, seen, waiting = {}, set(), ["/console"]
    for address in waiting:
        if kind_of(address) not in seen:
            seen.add(kind_of(address))
            answer = await web.get(address, follow_redirects=True)
            assert answer.status_code == 200, address
            if "html" in answer.headers["content-type"]:
                pages[address] = answer.text
                waiting += map(html.unescape, re.findall(r'href="(/[^"]*)"', answer.text))
    return pages
