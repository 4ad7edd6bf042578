"""The manual's files, commands and links, held to the product. Recipes and the first steps are also run, elsewhere."""

import hashlib
import json
import re
import shlex
from itertools import takewhile

import pytest
import trustme
import typer.main

from callgate_gateway.cli import app
from callgate_gateway.config.deployment import load_deployment
from tests.docs.pages import PAGES, anchors, blocks, inline
from tests.support.needs import ROOT

OTHER_PROGRAMS_FILES = {"openapi.yaml", "prometheus.yml"}
RUN_ELSEWHERE = {"suite.yaml"}
CALLGATE = typer.main.get_command(app)


def each_block(*languages):
    chosen = [block for block in blocks(*PAGES) if block.language in languages]
    assert chosen
    return pytest.mark.parametrize("block", chosen, ids=lambda block: block.place)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_block("yaml", "yml")
def test_yaml_loads_as_the_file_that_it_names_or_else_as_settings(block, tmp_path):
    name, text = block.file or "callgate.yaml", block.text
    if name in OTHER_PROGRAMS_FILES | RUN_ELSEWHERE:
        return
    assert name == "callgate.yaml" or name.startswith(("tools/", "policies/"))
    if re.match(r"(#.*\n)* ", text):  # An indented block is some entries of its file's usual section.
        text = ("upstreams:\n" if name == "callgate.yaml" else "rules:\n") + text
    (tmp_path / "callgate.yaml").touch()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    for pair in set(re.findall(r"(\w+)\.(?:pem|key)\b", text)):
        issued = trustme.CA().issue_cert("localhost")
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{pair}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{pair}.key")
    environment = {
        variable: "http://127.0.0.1/" if variable.endswith("_URL") else hashlib.sha256(variable.encode()).hexdigest()
        for variable in re.findall(r"\$\{(\w+)\}", text)
    }

    assert load_deployment(tmp_path / "callgate.yaml", environment).problems == []


@each_block("json", "python")
def test_json_and_python_are_well_formed(block):
    assert json.loads(block.text) if block.language == "json" else compile(block.text, block.place, "exec")


def find_command(words):
    command, words = CALLGATE, list(words)
    while words and hasattr(command, "commands") and re.fullmatch(r"[a-z]+", words[0]):
        assert words[0] in command.commands, f"{command.name or 'callgate'} has no command {words[0]}"
        command = command.commands[words.pop(0)]
    return command, words


def leaves(command, name="callgate"):
    if not hasattr(command, "commands"):
        return {name: command}
    return {
        path: leaf for word, each in command.commands.items() for path, leaf in leaves(each, f"{name} {word}").items()
    }


def command_lines(page):
    for line in (line for block in blocks(page) if block.language in ("sh", "bash") for line in block.lines):
        for found in re.finditer(r"(?:^|[;&|]\s*)(?:\w+=\S+ )*(?:\S*/)?callgate(?=\s|$)", line):
            words = shlex.split(line[found.end() :], comments=True)
            yield list(takewhile(lambda word: word not in (">", "|", "&", "&&"), words))


@each_page
def test_the_real_parser_takes_each_command_line(page):
    for words in command_lines(page):
        command, arguments = find_command(words)
        if "--help" not in arguments:
            assert not hasattr(command, "commands"), words
            command.make_context(" ".join(words), arguments)


@each_page
def test_a_command_named_in_the_text_exists_and_has_those_options(page):
    for code in (each.content for each in inline(page, "code_inline") if each.content.startswith("callgate ")):
        command, rest = find_command(re.sub(r"[][]", "", code).split()[1:])
        known = {name for leaf in (command, *leaves(command).values()) for each in leaf.params for name in each.opts}
        assert {word for word in rest if re.match(r"--?\w", word)} <= known | {"--help"}, code


def test_every_command_describes_itself_since_the_manual_leaves_that_to_help():
    assert [name for name, command in leaves(CALLGATE).items() if not command.help] == []


@each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in (each.attrs.get("href") or each.attrs["src"] for each in inline(page, "link_open", "image")):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
            broken.append(link)
    assert broken == []
