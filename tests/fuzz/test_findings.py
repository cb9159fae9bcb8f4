"""What fuzzing has found, and a check that the targets still run. None of it needs atheris."""

import base64
import json
import lzma

import pytest

from broker.credentials.foreign import Foreign
from broker.credentials.placeholders import Finder
from broker.policy.load import PolicyError
from broker.scan.patterns import author_pattern
from tests.fuzz.__main__ import NAMES
from tests.fuzz.documents import policy_from
from tests.fuzz.scanning import redacted, searched
from tests.fuzz.targets import TARGETS
from tests.support.encodings import PADDING, zipped
from tests.support.tokens import TOKEN


def test_every_target_passes_on_its_seeds():
    assert list(TARGETS) == NAMES.split()
    for name, target in TARGETS.items():
        seeds = list(target.seeds())
        assert seeds, name
        for seed in seeds:
            target.check(seed)


def test_aliases_cannot_nest_past_the_limit():
    chain = "".join(f"  a{n + 1}: &a{n + 1} {'[' * 25}*a{n}{']' * 25}\n" for n in range(60))
    with pytest.raises(PolicyError, match="this alias nests values more than 32 deep"):
        policy_from(f"version: 1\ndlp:\n  a0: &a0 x\n{chain}".encode())


@pytest.mark.parametrize(
    ("earlier", "parameters", "found"),
    [
        ("name=s", 'name="token"', b"token"),
        ("text", 'filename="a"; name="token"', b"token"),
        ("text", 'name="file"; filename="token"', None),
    ],
)
def test_only_a_parts_own_name_counts(earlier, parameters, found):
    body = f"{earlier}\r\n--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{TOKEN}".encode()
    assert Foreign([], Finder({})).in_form(body, len(body), multipart=True) == found


def test_basic_credentials_with_no_whole_placeholder_stay_as_sent():
    fields = [(b"Authorization", b"Basic  " + base64.b64encode(b"me:scrydon_secret_").rstrip(b"="))]
    assert Finder({}).fill_headers(fields, lambda *_: b"filled") == fields


def test_a_nul_in_a_pattern_loses_no_match():
    assert [found.start for found in author_pattern("own", "a\0b|code").find(b"a code")] == [2]


def test_a_pattern_that_recurses_for_ever_is_refused():
    with pytest.raises(PolicyError, match="never finishes"):
        policy_from(b"version: 1\ndlp: {patterns: {own: '(?0)a|(?0)|'}}")


def test_nested_counts_are_refused_before_they_are_written_out():
    with pytest.raises(ValueError, match="multiply to more than"):
        author_pattern("a", "((a{99}){99}){99}")
    assert list(author_pattern("a", r"(\d{4}-){3}[(]{1,9999}").find(b"1234-1234-1234-("))


@pytest.mark.parametrize("seekable", [True, False])
def test_a_zip_entry_that_runs_on_hides_no_archive(seekable):
    head = zipped(b"data", seekable=seekable)[: 30 + len("README")]
    hidden = lzma.compress(PADDING + TOKEN.encode())
    last_stored_block = b"\1\x08\x00\xf7\xff"  # which takes the next eight bytes
    assert searched([head + last_stored_block + hidden]) == {("github_token", ("xz",))}


def test_redaction_splits_no_escape_in_inner_json():
    body = json.dumps('"\\u0e99876501234"').encode()
    assert redacted([body], "json") == body
