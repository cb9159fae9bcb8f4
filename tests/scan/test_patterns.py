"""Authors' patterns: Hyperscan's gate never hides a match."""

import pytest

from broker.scan.patterns import author_pattern


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r"ab{,2}c", b"abc"),
        (r"(?i)orion-\d+", b"ORION-1"),
        (r"(?m)^key$", b"a\nkey\nb"),
        (r"^key\d", b"key1"),
        (r"(?:\A|\s)key[\^^]\^[^a]", b"key^^b"),
        (r"[]^]a(?#[)|^id]", b"id]"),
        (r"(?s)a.b", b"a\nb"),
        (r"(\w)-\1", b"x-x"),
        (r"(?P<n>[ab])(?i:(?P=n))", b"aA"),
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


TOO_LARGE = {
    "a space before the count": "(?x)(a{600}) {600}",
    "spaces inside the count": "(?x)(a{ 6 00 }){600}",
    "a comment before the count": "(?x)(a{600})#\n{600}",
    "a bracket in a comment": "(?x)(a{600}#(\n){600}",
    "verbose in one group": "(?x:(a{600}) {600})",
    "a comment group": "(a{600})(?#){600}",
    "a flag before the count": "(a{600})(?i){600}",
    "a bracket after a POSIX class": "(a{600}[[:alpha:](]){600}",
    "a flag that restarts the parser": "(?V1)(a{600}[[a](]){600}",
    "in a condition": "(b)?(?(1)c|(?=(a{600}){600})d)",
    "repeats without braces": "(?:" * 19 + "ab" + ")+" * 19,
    "groups around one letter": "(" * 20 + "a" + ")" * 20 + "{60000}",
}


@pytest.mark.parametrize("source", TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_would_be_written_out_too_often_is_refused(source):
    with pytest.raises(ValueError, match="multiply to more than"):
        author_pattern("p", source)


@pytest.mark.parametrize(
    "source", [r"(?x) a # (b{600}){600}", r"a{99}b{99}c{99}", r"((\w{1,999}\.){1,999}/){1,999}"]
)
def test_counts_that_do_not_multiply_are_accepted(source):
    author_pattern("p", source)
