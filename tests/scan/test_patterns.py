"""Authors' patterns: Hyperscan's gate never hides a match."""

import pytest

from broker.scan.patterns import author_pattern


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r"ab{,2}c", b"abc"),
        (r"(?i)orion-\d+", b"ORION-1"),
        (r"(?m)^key$", b"a\nkey\nb"),
        (r"(?s)a.b", b"a\nb"),
        (r"(\w)-\1", b"x-x"),
        (r"(?<=id )\d+(?!x)", b"id 12"),
        (r"a\sb\Z", b"a\vb"),
        (r"(?x) a  b # comment", b"ab"),
        (r"(?:secret){e<=1}", b"secrat"),
        (r"[[:alpha:]]{3}\d", b"abc1"),
        (r"\mword\M", b"a word"),
        (r"a++b|c\b", b"aab"),
        ("é+x".replace("é", "(é)"), "ééx".encode()),
    ],
)
def test_it_matches(source, text):
    assert list(author_pattern("p", source).find(text))


def test_a_group_called_secret_is_the_finding():
    (finding,) = author_pattern("p", r"pin (?P<secret>\d+)").find(b"pin 12")
    assert (finding.start, finding.end) == (4, 6)
