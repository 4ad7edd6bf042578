"""One rule decides what the console and the terminal show as codes."""

# ruff: noqa: RUF001

import json

import pytest

from callgate_gateway.cli import terminal
from callgate_gateway.console import text
from callgate_gateway.core.plurals import counted


def tags(word):
    return "".join(chr(0xE0000 + ord(char)) for char in word)


@pytest.mark.parametrize(
    "spelling",
    [
        "می\u200cخواهم",
        "PDF\u200cها",
        "مرحبا!\u200f",
        "क्\u200dष",
        "你好\u3000世界",
        "葛\U000e0100",
        "❤\ufe0f",
        "1\ufe0f\u20e3",
        "👩🏽\u200d💻",
        "🏳\ufe0f\u200d🌈",
        "\U0001fae8",  # Newer than some Pythons' tables.
        f"🏴{tags('gbsct')}\U000e007f",
        "Total\u00a0: 100\u202f€",
    ],
)
def test_ordinary_spelling_is_shown_as_it_is(spelling):
    assert terminal.visible(spelling) == spelling
    assert spelling in text.marked(spelling) and spelling in text.json_block([spelling])
    assert not text.hides(spelling)


@pytest.mark.parametrize(
    ("before", "hidden", "after"),
    [
        ("ann@exam", "\u200c", "ple.com"),
        ("ann@exam", "\u200d", "ple.com"),
        ("ann", "\u3000", "lee"),
        ("ann", "\u200f", "12"),
        ("1", "\ufe0f", "0"),
        ("ملف", "\u202e", "ملف"),
        ("ملف", "\u2067", ""),
        ("می", "\u200c\u200d", "خواهم"),
        ("❤", "\ufe0f\ufe01\ufe02", ""),
        ("葛", "\U000e0100\U000e0101", ""),
        ("Hello", tags("pay eve"), ""),
        ("🏴", tags("payeve") + "\U000e007f", ""),
        ("a", "\x1b", "[2J"),
    ],
)
def test_what_deceives_is_shown_as_codes(before, hidden, after):
    value = before + hidden + after
    assert text.marked(value).count("<mark>") == len(hidden)
    for shown in (text.marked(value), text.finalize(value), terminal.visible(value)):
        assert not set(hidden) & set(shown)
    assert json.loads(terminal.json_text(value)) == value


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\u2068علي\u2069"), (False, "علي")])
def test_a_terminal_gets_a_value_isolated_and_a_pipe_gets_it_bare(monkeypatch, is_terminal, shown):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    assert [terminal.styled(value).plain for value in ("علي", "ann")] == [shown, "ann"]


def test_isolates_stay_out_of_attributes_and_titles():
    value = text.finalize('علي "<b>"')
    page = text.without_stray_isolates(f'<title>{value}</title><a title="{value}">{value}</a>')
    assert page.count("<bdi>") == 1 and page.endswith("</bdi></a>") and "<b>" not in page


def test_a_noun_agrees_with_its_number():
    assert [counted(number, "call") for number in (0, 1, 1200)] == ["0 calls", "1 call", "1,200 calls"]
    assert counted(2, "retry", "retries") == "2 retries"
