"""Responses flow as they come, memory stays flat, and no byte of a secret gets through."""

import base64
import gzip
import hashlib
import json
import os
import random
import re
import threading
import time
import zlib
from itertools import batched, pairwise

import brotli
import pytest

from broker.chain.refusal import EventPosition
from broker.scan.members import zstd
from tests.support.brokers import eventually, policy_for
from tests.support.client import client, fetch
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import CUT, Reply

EVENTS = {"Content-Type": "text/event-stream"}
MIB = 2**20
LARGE = int(os.environ.get("EGRESS_TEST_MIB", "256"))
key = KEY.encode()
versions = pytest.mark.parametrize("http2", [False, True], ids=["h1", "h2"])


@pytest.fixture
def upstream(serve_upstream):
    return serve_upstream(protocols=("h2", "http/1.1"))


def flushing(encoding):
    """A function that compresses one piece of a stream, and one that decompresses a prefix."""
    if encoding == "gzip":
        stream = zlib.compressobj(wbits=31)
        return (
            lambda data: stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH),
            lambda data: zlib.decompressobj(31).decompress(data),
        )
    if encoding == "br":
        stream = brotli.Compressor()
        return lambda data: stream.process(data) + stream.flush(), lambda data: brotli.Decompressor().process(
            data
        )
    return bytes, bytes


@versions
@pytest.mark.parametrize("encoding", ["identity", "gzip", "br"])
def test_each_event_arrives_before_the_next_is_sent(broker, upstream, api, http2, encoding):
    compress, decompress = flushing(encoding)
    events = [b'data: {"n": %d}\n\n' % number for number in range(40)]
    gates = [threading.Event() for _ in events]
    steps = [step for event, gate in zip(events, gates, strict=True) for step in (compress(event), gate)]
    upstream.reply = Reply(steps, EVENTS | {"Content-Encoding": encoding})
    with client(broker, api, http2=http2) as session:
        answer = session.send()
        for count, gate in enumerate(gates, 1):
            expected = b"".join(events[:count])
            session.read(
                answer, until=lambda answer, expected=expected: decompress(bytes(answer.body)) == expected
            )
            assert not answer.over
            gate.set()


@versions
def test_a_secret_in_an_event_stream_ends_it_with_an_error_event(broker, upstream, api, http2):
    gate = threading.Event()
    upstream.reply = Reply([b"data: fine\n\nevent: delta\ndata: " + key[:9], gate, key[9:] + b"\n\n"], EVENTS)
    with client(broker, api, http2=http2) as session:
        answer = session.read(session.send(), until=lambda answer: answer.body)
        gate.set()
        session.read(answer)
    delivered, _, error = answer.body.partition(b"event: error\ndata: ")
    assert (delivered, answer.complete) == (b"data: fine\n\nevent: delta\n", False)
    assert json.loads(error)["error"] == "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED"
    assert (broker.record()["decision"], broker.record()["status"]) == ("deny", 200)


def events_in(stream):
    """The (type, data) pairs that the HTML standard has a client dispatch."""
    events, kind, data = [], "message", []
    for line in re.split(r"\r\n|\r|\n", stream.decode("utf-8-sig"))[:-1]:
        name, _, value = line.partition(":")
        if not line:
            events += [(kind, "\n".join(data))] if data else []
            kind, data = "message", []
        elif name == "event":
            kind = value.removeprefix(" ")
        elif name == "data":
            data.append(value.removeprefix(" "))
    return events


def test_the_error_event_stands_alone(broker, upstream, api):
    for sent, before in [
        (b"data: a\n\n", ["message"]),
        (b"data: a\n\nevent: b\n", ["message"]),
        (b"data: a\n\nevent: b\ndata: c\n", ["message", "incomplete"]),
        (b"data: " + b"a line too long to hold. " * 4000, ["incomplete"]),
    ]:
        gate = threading.Event()
        upstream.reply = Reply([sent, gate, key + b"\n\n"], EVENTS)
        with client(broker, api) as session:
            answer = session.read(session.send(), until=lambda answer: answer.body)
            gate.set()
            *earlier, (kind, data) = events_in(session.read(answer).body)
        assert ([kind for kind, _ in earlier], kind) == (before, "error")
        assert json.loads(data)["error"] == "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED"


@pytest.mark.parametrize("newline", [b"\n", b"\r", b"\r\n"])
def test_an_event_stream_can_be_broken_off_at_any_byte(newline):
    stream = b"data: a\n\n: comment\nevent: b\ndata\ndata: c\nid: 1\n\n\n".replace(b"\n", newline)
    for end in range(len(stream) + 1):
        sent = b"\xef\xbb\xbf" + stream[:end]
        for size in (1, 2, len(sent)):
            position = EventPosition()
            for piece in batched(sent, size):
                position.advance(bytes(piece))
            events = events_in(sent + position.break_off() + b"event: error\ndata: x\n\n")
            assert [event for event in events if event[0] != "incomplete"] == [
                *events_in(sent),
                ("error", "x"),
            ]


@versions
@pytest.mark.parametrize("encoding", ["identity", "gzip", "br"])
@pytest.mark.slow
def test_no_byte_of_a_secret_at_any_boundary(start, upstream, api, http2, encoding):
    credentials = {name: {"from": {"env": name}, "hosts": ["api.test"]} for name in ("KEY", "AWKWARD")}
    broker = start(policy_for(upstream.port, credentials=credentials))
    wrapped = base64.encodebytes(bytes(45) + key)
    with_spaces = AWKWARD.encode()
    splits = [(key, at) for at in (1, 16, 31)] + [(with_spaces, 18), (wrapped, 77), (wrapped, 80)]
    for secret, at in splits:
        compress, decompress = flushing(encoding)
        gate = threading.Event()
        steps = [compress(b"clear\n"), gate, compress(secret[:at]), 0.03, compress(secret[at:] + b"\n\n"), 9]
        upstream.reply = Reply(steps, {"Content-Encoding": encoding})
        with client(broker, api, http2=http2) as session:
            answer = session.read(session.send(), until=lambda answer: answer.body)
            gate.set()
            session.read(answer)
        assert (decompress(bytes(answer.body)), answer.complete) == (b"clear\n", False)


def test_what_is_held_does_not_depend_on_the_secret(broker, upstream, api):
    delivered = []
    for guess in (key[:-1], b"X" * (len(key) - 1)):
        upstream.reply = Reply([b"line\nguess: " + guess, 0.2, CUT])
        delivered.append(fetch(broker, api).body)
    assert delivered == [b"line\n"] * 2


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("zstd", zstd.compress), ("gzip, gzip", lambda data: gzip.compress(gzip.compress(data)))],
)
@pytest.mark.slow
def test_zstd_and_stacked_encodings_are_held_whole(broker, upstream, api, encoding, compress):
    noise = random.Random(1).randbytes(6 * MIB)
    for tail, code in ((key, "RESPONSE_SECRET_BLOCKED"), (b"", None)):
        body = compress(noise + tail)
        upstream.reply = Reply([0.1, body[:-20], 0.2, body[-20:]], {"Content-Encoding": encoding})
        answer = fetch(broker, api)
        assert (answer.code, answer.complete) == (code, True)
    assert answer.body == body


@versions
@pytest.mark.parametrize("declared", [True, False])
def test_a_late_secret_never_looks_complete(broker, upstream, api, http2, declared):
    body = b"filler\n" * 500_000 + key + b"\n"
    upstream.reply = Reply(body if declared else [body])
    answer = fetch(broker, api, http2=http2)
    assert (answer.status, answer.complete) == (200, False)
    assert key[:4] not in answer.body
    assert broker.record()["code"] == "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED"


def test_a_late_trailer_can_still_spoil_a_declared_length(start, serve_upstream):
    upstream = serve_upstream(protocols=("h2",))
    upstream.reply = Reply([b"whole\n", 0.3], {"Content-Length": "6"}, trailers={"x": KEY})
    answer = fetch(start(policy_for(upstream.port)), f"api.test:{upstream.port}")
    assert (answer.body, answer.complete) == (b"whole", False)


@versions
def test_a_download_that_passes_the_limit_midway(start, upstream, api, http2):
    broker = start(policy_for(upstream.port, limits={"response_bytes": "3MiB"}))
    upstream.reply = Reply([b"a\n" * 2**16] * 40)
    answer = fetch(broker, api, http2=http2)
    assert not answer.complete
    assert len(answer.body) <= 3 * MIB
    assert broker.record()["code"] == "TOOL_VENDOR_RESULT_TOO_LARGE"


@versions
@pytest.mark.slow
def test_allowed_bytes_arrive_unchanged(broker, upstream, api, http2):
    rng = random.Random(7)
    with client(broker, api, http2=http2) as session:
        for _ in range(25):
            data = rng.choice([rng.randbytes, lambda n: base64.encodebytes(rng.randbytes(n)), bytes])(
                rng.choice([1, 1000, 70_000, 3 * MIB])
            )
            encoding, body = rng.choice([("identity", data), ("gzip", gzip.compress(data, 1))])
            cuts = sorted({0, len(body), *(rng.randrange(len(body)) for _ in range(8))})
            pieces = [body[start:end] for start, end in pairwise(cuts)]
            upstream.reply = Reply(
                [pieces[0], rng.choice([0, 0.07]), *pieces[1:]], {"Content-Encoding": encoding}
            )
            answer = session.request("POST", "/", {"Content-Encoding": encoding}, pieces)
            assert (answer.complete, answer.body == body, upstream.seen[-1].body == body) == (
                True,
                True,
                True,
            )


def stalls(progress):
    before = progress()
    time.sleep(0.3)
    return progress() == before


@versions
@pytest.mark.slow
def test_a_large_download_to_a_slow_reader_takes_little_memory(broker, upstream, api, http2):
    fetch(broker, api, http2=http2)
    before = broker.memory()
    upstream.reply = Reply([random.Random(1).randbytes(MIB)] * LARGE)
    size = 0
    with client(broker, api, http2=http2) as session:
        answer = session.read(session.send(), until=lambda answer: answer.body)
        eventually(lambda: stalls(lambda: upstream.bytes_sent))
        assert upstream.bytes_sent < 64 * MIB
        while not answer.over:
            size += len(session.read(answer, until=lambda answer: len(answer.body) > MIB).body)
            answer.body.clear()
    assert (size, answer.complete) == (LARGE * MIB, True)
    assert broker.memory() - before < 64


@versions
@pytest.mark.slow
def test_a_large_upload_to_a_slow_reader_takes_little_memory(start, upstream, api, http2):
    broker = start(policy_for(upstream.port, limits={"request_bytes": "2GiB"}))
    fetch(broker, api, http2=http2)
    before = broker.memory()
    upstream.read_gate = 0.5
    pieces, digest = [random.Random(1).randbytes(MIB)] * (LARGE // 2), hashlib.sha256()
    answer = fetch(
        broker, api, "PUT", "/", {"Authorization": "Bearer scrydon_secret_key"}, pieces, http2=http2
    )
    for piece in pieces:
        digest.update(piece)
    assert (answer.status, upstream.seen[-1].digest.digest()) == (200, digest.digest())
    assert upstream.seen[-1].headers["authorization"] == f"Bearer {KEY}"
    assert broker.memory() - before < 64


def test_a_spilled_upload_is_checked_whole_and_filled(broker, upstream, api):
    filler = b"x" * (20 * MIB)
    assert fetch(broker, api, "POST", body=[filler, key]).code == "DLP_BLOCKED"
    assert upstream.connections == 0
    assert fetch(broker, api, "POST", body=[filler, b"scrydon_secret_key.", filler]).status == 200
    assert upstream.seen[0].body == filler + key + b"." + filler


def test_a_bomb_takes_little_memory_and_lets_others_pass(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"scan_bytes": "64GiB"}))
    bomb = zstd.compress(bytes(256 * MIB)) * 200
    upstream.reply = lambda seen: (
        Reply(bomb, {"Content-Encoding": "zstd"}) if seen.target == "/bomb" else Reply()
    )
    fetch(broker, api)
    before = broker.memory()
    with client(broker, api) as session:
        session.send("GET", "/bomb")
        eventually(lambda: upstream.bytes_sent > len(bomb))
        for _ in range(5):
            assert fetch(broker, api).body == b"ok"
        assert "/bomb" not in [record["path"] for record in broker.records()]
    assert broker.memory() - before < 64


def test_bodies_in_flight_are_bounded_on_disk(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"spool_bytes": "8MiB"}))
    assert fetch(broker, api, "POST", body=bytes(9 * MIB)).code == "EGRESS_UNAVAILABLE"
    for _ in range(3):
        assert fetch(broker, api, "POST", body=bytes(7 * MIB)).status == 200


def test_a_stream_that_once_spilled_gives_its_disk_back(start, upstream, api, tmp_path):
    (tmp_path / "addon.py").write_text("def response(flow): pass")  # so that 8 MiB are held at first
    broker = start(
        policy_for(upstream.port, limits={"spool_bytes": "16MiB"}), "--addon", tmp_path / "addon.py"
    )
    upstream.reply = Reply([b"one endless line " * 10_000] * 300)
    assert fetch(broker, api).complete
