"""Redaction skips a value that is harmless, so no value that a close reading would change may pass for one."""

import json
import random

import pytest

from callgate_gateway.audit.redaction import Redaction, Redactor
from callgate_gateway.config.settings import AuditSettings
from callgate_gateway.core.secrets import Secret, Secrets
from tests.gateway.audit.test_redaction import CARD, COMMANDS, LONG, X

SECRETS = Secrets([Secret("known-credential-81"), Secret("4821937")])
ORDINARY = [
    "",
    "east",
    "name",
    "value",
    "shipping",
    "it's",
    'say "',
    "größe",
    "[1",
    "{}",
    "2027-01-01T06:00:00Z",
    7,
    None,
]
SUSPECT = [
    *COMMANDS,
    *(CARD, int(CARD), LONG, f"ghp_{LONG}", "known-credential-81", 4821937, "password", "stripe_key", "-p", "mysql"),
    *(f"P\u0130N={X}", f"create user a identified by '{X}'", "badge.no", "order-77", f"https://ada:{X}@a.example"),
]


def make_value(rng, depth=0):
    def leaf():
        return rng.choice(SUSPECT if rng.random() < 0.15 else ORDINARY)

    if depth == 3 or rng.random() < 0.3:
        return leaf()
    members = [make_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    value = members if rng.random() < 0.4 else {str(leaf()): member for member in members}
    return json.dumps(value) if rng.random() < 0.2 else value


@pytest.mark.parametrize("settings", [{}, {"redact_keys": ["badge_no"]}, {"redact_patterns": [r"^order-\d+$"]}])
def test_a_close_reading_changes_nothing_in_a_harmless_value(settings):
    redactor, thorough = (Redactor(SECRETS, AuditSettings(**settings)) for _ in range(2))
    thorough.is_harmless = lambda _: False
    rng = random.Random(1)
    harmless = [value for value in (make_value(rng) for _ in range(3000)) if redactor.is_harmless(value)]

    assert 1000 < len(harmless) < 2900
    assert [Redaction(thorough, thorough.scrubber).value(value) for value in harmless] == harmless


def test_json_inside_a_text_can_be_harmless():
    redactor = Redactor(SECRETS, AuditSettings())
    assert redactor.is_harmless({"content": [{"type": "text", "text": '{"region": "east", "stock": 5}'}]})
    assert not redactor.is_harmless({"content": [{"type": "text", "text": '{"region": "east", "stock": 4821937}'}]})


def test_a_repeated_key_in_json_inside_a_text_hides_no_secret():
    cleaned = Redaction(Redactor(SECRETS, AuditSettings()), SECRETS.elsewhere).value(
        f'{{"password":"{X}","password":null}}'
    )
    assert cleaned == '{"password":"[redacted]","password":[redacted]}'
