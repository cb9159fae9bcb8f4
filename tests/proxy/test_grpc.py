"""gRPC, with grpcio at both ends."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from broker.proxy.authority import key_pem
from broker.proxy.certificates import new_key, new_leaf
from tests.support.brokers import HOSTS, policy_for
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import CA

BEARER = [("authorization", "Bearer scrydon_secret_key")]


class Service(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls, self.messages = [], []

    def service(self, details):
        self.calls.append(dict(details.invocation_metadata))
        return grpc.stream_stream_rpc_method_handler(self.answer)

    def answer(self, requests, context):
        if "speak-first" in self.calls[-1]:
            yield b"hello"
        for message in requests:
            self.messages.append(message)
            if message == b"fail":
                context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
            context.set_trailing_metadata([("x-last", KEY if message == b"leak in trailers" else "yes")])
            yield KEY.encode() * 50 if message == b"leak" else message


@pytest.fixture(params=[grpc.Compression.NoCompression, grpc.Compression.Gzip], ids=["plain", "gzip"])
def compression(request):
    return request.param


@pytest.fixture
def service(compression):
    key, service = new_key(), Service()
    leaf = new_leaf("api.test", key, CA.chain[0], CA._key).public_bytes(Encoding.PEM)
    server = grpc.server(ThreadPoolExecutor(4), [service], compression=compression)
    service.port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key_pem(key), leaf)]))
    server.start()
    yield service
    server.stop(0).wait()


@pytest.fixture
def connect(start, service, compression):
    channels = []

    def connect(host="serve", **sections):
        broker = start(policy_for(service.port, **sections), host=host)
        trust = grpc.ssl_channel_credentials(broker.ca.read_bytes())
        options = [("grpc.http_proxy", broker.url), ("grpc.dns_enable_srv_queries", 0)]
        channels.append(grpc.secure_channel(f"api.test:{service.port}", trust, options, compression))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name, caught.value.details().partition(":")[0]


@pytest.mark.parametrize("host", HOSTS)
def test_unary(connect, service, host):
    call = connect(host, limits={"message_bytes": "3MiB"}).unary_unary("/test.Echo/Say")
    message = bytes(range(256)) * 8000
    reply, details = call.with_call(message, metadata=BEARER, timeout=30)
    assert (reply == message, dict(details.trailing_metadata())) == (True, {"x-last": "yes"})
    assert service.calls[0]["authorization"] == f"Bearer {KEY}"
    assert call(b"") == b""
    assert failure(lambda: call(b"fail")) == ("NOT_FOUND", "no such thing")

    calls = len(service.calls)
    for message, status, code in [
        (TOKEN.encode() + bytes(500), "PERMISSION_DENIED", "DLP_BLOCKED"),
        (b"scrydon_secret_key" + bytes(500), "PERMISSION_DENIED", "CREDENTIAL_PLACEMENT_DENIED"),
        (bytes(4_000_000), "RESOURCE_EXHAUSTED", "REQUEST_TOO_LARGE"),
    ]:
        assert failure(lambda message=message: call(message)) == (status, f"TOOL_VENDOR_{code}")
    assert len(service.calls) == calls
    for message in (b"leak", b"leak in trailers"):
        assert failure(lambda message=message: call(message)) == (
            "PERMISSION_DENIED",
            "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED",
        )


@pytest.mark.parametrize(
    ("last", "code"),
    [(TOKEN.encode() + bytes(500), "DLP_BLOCKED"), (b"leak", "RESPONSE_SECRET_BLOCKED")],
    ids=[0, 1],
)
def test_a_stream_goes_message_by_message_and_spends_one_request(connect, service, last, code):
    channel, outbox = connect(limits={"requests": 1}), queue.Queue()
    replies = channel.stream_stream("/test.Echo/Chat")(
        iter(outbox.get, None), metadata=[("speak-first", "1")]
    )
    assert next(replies) == b"hello"
    for number in range(20):
        outbox.put(b"message %d" % number)
        assert next(replies) == b"message %d" % number
    outbox.put(last)
    assert failure(lambda: next(replies)) == ("PERMISSION_DENIED", f"TOOL_VENDOR_{code}")
    outbox.put(None)
    assert TOKEN.encode() not in b"".join(service.messages)
    assert failure(lambda: channel.unary_unary("/test.Echo/Say")(b"")) == (
        "RESOURCE_EXHAUSTED",
        "TOOL_VENDOR_EGRESS_BUDGET_EXHAUSTED",
    )


def test_a_long_stream_both_ways_at_once(connect):
    messages = [bytes([number]) * 200_000 for number in range(200)]
    assert list(connect().stream_stream("/test.Echo/Chat")(iter(messages), timeout=60)) == messages
