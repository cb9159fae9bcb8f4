import pytest

from broker.codes import Code, Denial
from broker.credentials import sources
from broker.credentials.placeholders import BodySearch, Finder, splice
from broker.policy.model import Credential, Source
from broker.scan.findings import Edit


@pytest.fixture
def read(tmp_path):
    def read(content=None, optional=False, **source):
        if content is not None:
            (tmp_path / "secret").write_bytes(content)
        source = Source(tmp_path, **source or {"file": tmp_path / "secret"})
        value = sources.read_credential(Credential("key", source, (), optional=optional))
        return value and value.secret

    return read


@pytest.mark.parametrize(
    "saved", [b"made up value", b"made up value\n", b"\xef\xbb\xbf made up value\r\n\r\n"]
)
def test_a_secret_as_people_save_it(read, saved):
    assert read(saved) == read(command=("cat", "secret")) == b"made up value"


@pytest.mark.parametrize(
    ("content", "source", "words"),
    [
        (b"hunter2", {}, "too short"),
        (b"hunter2 and\nhunter3", {}, "several lines"),
        ("hunter2 hunter2".encode("utf-16"), {}, "not UTF-8"),
        (b"hunter2" * 9999, {}, "longer than"),
        (b"scrydon_secret_key", {}, "holds a placeholder"),
        (None, {"command": ("sh", "-c", "echo hunter2hunter2; exit 3")}, "status 3"),
        (None, {"command": ("no-such-program",)}, "cannot run"),
        (None, {"command": ("sh", "-c", "sleep 60 & sleep 60")}, "did not finish"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("optional", [False, True])
def test_a_bad_secret_is_an_error_that_does_not_quote_it(read, monkeypatch, content, source, words, optional):
    monkeypatch.setattr(sources, "COMMAND_TIMEOUT", 1 if words == "did not finish" else 30)
    with pytest.raises(Denial, match=words) as denial:
        read(content, optional, **source)
    assert (denial.value.code, "hunter2" in denial.value.reason) == (Code.CONTEXT_INVALID, False)


@pytest.mark.parametrize("source", [{}, {"env": "NOT_SET"}, {"command": ("true",)}])
def test_only_an_optional_secret_may_be_missing(read, source):
    assert read(optional=True, **source) is None
    with pytest.raises(Denial):
        read(**source)


def test_placeholders_are_found_and_replaced_at_every_split():
    body = b"scrydon_secret_a, scrydon_secret_ " + b"." * 150 + b"scrydon_secret_bb scrydon_secret_c"
    for size in range(1, len(body) + 1):
        pieces, search = [body[at : at + size] for at in range(0, len(body), size)], BodySearch(Finder({}))
        spots = [spot for piece in pieces for spot in search.feed(piece)] + search.finish()
        edits = [Edit(spot.start, spot.end, spot.name.upper().encode()) for spot in spots]
        assert b"".join(splice(pieces, edits)) == b"A, scrydon_secret_ " + b"." * 150 + b"BB C"
