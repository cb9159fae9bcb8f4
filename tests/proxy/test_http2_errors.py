"""HTTP/2's error codes and settings (RFC 9113 6 to 8)."""

import struct

import h2.events
import pytest
from h2.errors import ErrorCodes

from tests.support.brokers import policy_for
from tests.support.client import Answer, client, fetch
from tests.support.upstream import GoAway, Reply, Reset

GRPC = {"content-type": "application/grpc"}


@pytest.fixture
def upstream(serve_upstream):
    return serve_upstream(protocols=("h2", "http/1.1"))


def message(content):
    return b"\0" + len(content).to_bytes(4) + content


def refuse_first(upstream, refusal):
    upstream.reset()
    upstream.reply = lambda seen: (
        Reply(wait=refusal) if len(upstream.seen) == 1 else Reply([bytes(seen.body)], GRPC)
    )


def test_a_grpc_call_is_sent_again_only_if_it_was_not_processed(broker, upstream, api):
    small, large = [message(b"one"), message(b"two")], [message(bytes(100_000))]
    for refusal, messages, attempts in [
        (Reset(ErrorCodes.REFUSED_STREAM), small, 2),
        (GoAway(), small, 2),
        (Reset(ErrorCodes.INTERNAL_ERROR), small, 1),
        (Reset(ErrorCodes.REFUSED_STREAM), large, 1),
    ]:
        refuse_first(upstream, refusal)
        answer = fetch(broker, api, "POST", "/", GRPC, messages, http2=True)
        assert [seen.body for seen in upstream.seen] == [b"".join(messages)] * attempts
        assert (answer.code, answer.body) == (
            (None, b"".join(messages)) if attempts == 2 else ("EGRESS_FAILED", b"")
        )


@pytest.mark.parametrize("refusal", [Reset, GoAway])
def test_an_upstream_that_requires_http_1_gets_it(start, serve_upstream, refusal):
    upstreams = [serve_upstream(protocols=("h2", "http/1.1")) for _ in range(2)]
    broker = start(policy_for(*(upstream.port for upstream in upstreams)))
    # Only a GOAWAY promises that the request had no effect.
    posts = [200, 200] if refusal is GoAway else [502, 200]
    for upstream, method, statuses in zip(upstreams, ("GET", "POST"), ([200, 200], posts), strict=True):
        upstream.reply = lambda seen: Reply(
            wait=refusal(ErrorCodes.HTTP_1_1_REQUIRED) if seen.version == "2" else 0
        )
        answers = [fetch(broker, f"api.test:{upstream.port}", method, http2=True) for _ in statuses]
        assert [answer.status for answer in answers] == statuses
        assert [seen.version for seen in upstream.seen] == ["2"] + ["1.1"] * statuses.count(200)


def test_the_sandbox_can_shrink_the_header_table_but_not_grow_it(broker, api):
    with client(broker, api, http2=True) as session:
        for sizes, used in [((2**30,), 4096), ((2000, 100, 100), 100)]:
            for size in sizes:
                session.engine.update_settings({1: size})
            assert session.request().body == b"ok"
            assert session.engine.decoder.header_table_size == used


def test_a_connection_error_keeps_its_own_code(broker, api):
    with client(broker, api, http2=True) as session:
        session.request()
        session.sock.sendall(b"\0\0\4\x08\0\0\0\0\0" + struct.pack(">I", 2**31 - 1))  # overflows the window
        received = b"".join(iter(session.sock.recv, b""))
        events = session.engine.receive_data(received)
    codes = [event.error_code for event in events if isinstance(event, h2.events.ConnectionTerminated)]
    assert codes == [ErrorCodes.FLOW_CONTROL_ERROR]


def test_connect_is_refused_on_its_own_stream(broker, upstream, api):
    extended = [(":protocol", "websocket"), (":scheme", "https"), (":path", "/")]
    with client(broker, api, http2=True) as session:
        assert session.request().body == b"ok"
        assert not session.engine.remote_settings.enable_connect_protocol
        for extra in ([], extended):
            stream = session.engine.get_next_available_stream_id()
            answer = session.answers[stream] = Answer()
            session.engine.send_headers(stream, [(":method", "CONNECT"), (":authority", api), *extra])
            session.flush()
            assert session.read(answer).code == "EGRESS_PROTOCOL_INVALID"
        assert session.request().body == b"ok"
    assert [seen.method for seen in upstream.seen] == ["GET", "GET"]
