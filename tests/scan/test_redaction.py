"""Numbers in JSON that is itself inside a string."""

import json

import pytest

from broker.scan.personal import opt_in
from broker.scan.redaction import Redactor
from broker.scan.scanner import Scanner
from broker.scan.stream import StreamScanner

CARD, MARK = 4111111111111111, "REDACTED-credit_card"
SCANNER = Scanner([], {"credit_card": opt_in("credit_card")})
SHAPES = {
    "member": lambda card: {"card": card},
    "members": lambda card: {"a\\": card, "b": {"c": [card]}, "d": 1},
    "array": lambda card: [card, 1.5, None, card],
    "after a string": lambda card: ["a", [True, card], "b"],
    "in a string": lambda card: {"a": f"{card}", "b": f"cards: {card}, and more"},
}


def redacted(text, size=9):
    redactor = Redactor(StreamScanner(SCANNER, frozenset({"credit_card"}), by_line=False), "json", bool)
    pieces = [redactor.feed(text[at : at + size].encode()) for at in range(0, len(text), size)]
    return (b"".join(pieces) + redactor.finish()).decode()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_number_becomes_a_string_at_any_depth(shape, indent):
    given, expected = (json.dumps(SHAPES[shape](card), indent=indent) for card in (CARD, MARK))
    for _ in range(3):
        given, expected = json.dumps({"text": given}), json.dumps({"text": expected})
        assert redacted(given) == expected


@pytest.mark.parametrize("prose", ["{}", 'say "card": {} twice', '"one", {}, two', "pay with {}, 2 times"])
def test_prose_gets_no_quotes(prose):
    assert json.loads(redacted(json.dumps([prose.format(CARD)]))) == [prose.format(MARK)]
