"""The manual's pages, as a Markdown parser reads them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.support.needs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    @property
    def file(self):
        """The file that a first line of comment names."""
        named = re.match(r"# (\S+\.ya?ml)\n", self.text)
        return named and named[1]

    @property
    def lines(self):
        return [line for line in self.text.replace("\\\n", "").splitlines() if shlex.split(line, comments=True)]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(*pages):
    return [
        Block(f"{page.relative_to(ROOT)}:{token.map[0] + 1}", token.info, token.content)
        for page in pages
        for token in tokens(page)
        if token.type == "fence"
    ]


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def anchors(page):
    """As GitHub makes them."""
    found = []
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-"))
    return found
