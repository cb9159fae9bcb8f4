"""Hyperscan reports every match, whatever surrounds it."""

import random
import subprocess
import sys

import pytest

from broker.scan.engine import Triggers
from broker.scan.patterns import author_pattern
from tests.support.expressions import check_random_expressions


@pytest.mark.slow
def test_random_expressions():
    for seed in range(200):
        check_random_expressions(random.Random(seed))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r"\s[ -]{0,32}[:=]", b" -="),
        (r"[&;](?:[ +]|%20){0,32}(?:_|%5f)(?:m|%6d)ethod=", b"&_method="),
        (
            r"(?s)key\w*(?:q.*[A-O]_|y.*[a-o]!|u.*[P-_];|t.*[ -/]=|\d*1\d{16})+",
            b"keyqyut" + b"~" * 40 + b"A_",
        ),
    ],
)
def test_a_match_after_any_amount_of_filler(source, text):
    triggers = Triggers([(source, 0)], 99)
    for size in range(100):
        assert (0, size + len(text)) in triggers.hits(b"~" * size + text + b"~" * (size % 2 * 40))


def test_a_pattern_that_spells_what_is_mended():
    text = b"\x0e" + bytes(15) + (b"\xfe" + b"\xff" * 15) * 4 + b"trailer-text"
    pattern = author_pattern("p", "".join(f"\\x{byte:02x}" for byte in text))
    assert any(pattern.find(b"~" * 100 + text + b"~" * 100))


def test_long_text_does_not_overflow_the_stack():
    source = "(?:secret){8,20}(?:(?:secret){0,32}){8,20}PRJ-[ -]="
    data = b"~" * 5000 + b"secret" * 8 + b"PRJ- ="
    program = f"from broker.scan.engine import *; print(Triggers([({source!r}, ONCE)], 1).hits({data!r}))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"[(0, {len(data)})]\n"
