"""The README's steps are those of Getting started, which another test runs."""

import shlex

from tests.docs.pages import blocks
from tests.support.needs import ROOT

README, GUIDE = blocks(ROOT / "README.md"), blocks(ROOT / "docs/getting-started.md")


def commands(page):
    lines = [line for block in page if block.language == "sh" for line in block.lines]
    return {tuple(shlex.split(line, comments=True)) for line in lines if "callgate " in line}


def test_its_commands_and_its_tool_file_are_the_guides():
    assert commands(README)
    assert commands(README) <= commands(GUIDE)
    [tool_file] = [block.text for block in README if block.file]
    assert tool_file in [block.text for block in GUIDE]
