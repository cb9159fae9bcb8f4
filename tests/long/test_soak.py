"""Half a million mixed requests through one broker, while its policy reloads and its secrets rotate."""

import asyncio
import gzip
import json
import os
import random
import signal
import ssl
import subprocess
from collections import Counter

import httptools
import pytest
import uvloop
import websockets

from broker.proxy.authority import Authority
from tests.support.brokers import eventually, policy_for
from tests.support.client import client
from tests.support.processes import BIN
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import CA

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 500_000))
CLIENTS, ROUNDS, BUDGET = 16, 10, REQUESTS // 500
DOCUMENT = json.dumps([{"id": n, "sha": random.Random(n).randbytes(20).hex()} for n in range(40)]).encode()
SIGNED = b"Authorization: Bearer scrydon_secret_key\r\n"


def response(body, head=b"", status=b"200 OK"):
    return b"HTTP/1.1 %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, head, len(body), body)


def request(line, head=SIGNED, body=b""):
    return b"%b HTTP/1.1\r\nHost: api.test\r\n%b%b\r\n%b" % (
        line,
        head,
        b"Content-Length: %d\r\n" % len(body) * bool(body),
        body,
    )


CHUNKED = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
REPLIES = {
    b"/gzip": response(gzip.compress(DOCUMENT), b"Content-Encoding: gzip\r\n"),
    b"/large": response(DOCUMENT * 1200),
    b"/events": CHUNKED + b"9\r\ndata: 1\n\n\r\n" * 5 + b"0\r\n\r\n",
    b"/away": response(b"", b"Location: /\r\n", b"302 Found"),
    b"/echo": response(KEY.encode()),
}
# Each kind's weight, its bytes, and what may come of it.
KINDS = {
    "get": (600, request(b"GET /"), {"200"}),
    "post": (100, request(b"POST /", body=DOCUMENT), {"200"}),
    "gzip": (40, request(b"GET /gzip"), {"200"}),
    "events": (30, request(b"GET /events"), {"200"}),
    "redirect": (20, request(b"GET /away"), {"302"}),
    "large": (0.5, request(b"GET /large"), {"200"}),
    "spilled": (0.2, request(b"PUT /", body=DOCUMENT * 1200), {"200"}),
    "minted": (30, request(b"GET /", SIGNED.replace(b"key", b"minted")), {"200"}),
    "rotated": (30, request(b"GET /", SIGNED.replace(b"key", b"rotated")), {"200"}),
    "token out": (30, request(b"POST /", body=TOKEN.encode()), {"DLP_BLOCKED"}),
    "secret back": (20, request(b"GET /echo"), {"RESPONSE_SECRET_BLOCKED"}),
    "header": (20, request(b"GET /", b"Via: a\r\n"), {"HEADER_DENIED"}),
    "reset": (2, request(b"POST /reset", body=b"x"), {"EGRESS_FAILED"}),
    "budget": (20, request(b"GET /budget"), {"200", "EGRESS_BUDGET_EXHAUSTED"}),
    # One policy refuses its header, and the other its body. Only half of each would let it through.
    "flip": (20, request(b"POST /flip", b"X-Flip: 1\r\n", b"FLIP-123456"), {"HEADER_DENIED", "DLP_BLOCKED"}),
}


class Origin(asyncio.Protocol):
    """Much leaner than the usual test upstream, and it keeps only counts."""

    def __init__(self, seen):
        self.seen, self.parser = seen, httptools.HttpRequestParser(self)
        self.data_received = self.parser.feed_data

    def connection_made(self, transport):
        self.transport = transport

    def on_url(self, url):
        self.url = url

    def on_header(self, _name, value):
        self.seen["placeholder"] += b"scrydon" in value

    def on_message_complete(self):
        self.seen[self.url] += 1
        if self.url == b"/reset":
            self.transport.abort()
        elif self.url == b"/token":
            self.transport.write(
                response(json.dumps({"access_token": os.urandom(20).hex(), "expires_in": 20}).encode())
            )
        else:
            self.transport.write(REPLIES.get(self.url) or response(DOCUMENT[:1024]))


class Verdict:
    code, done = None, False

    def on_header(self, name, value):
        if name == b"X-Egress-Error":
            self.code = value.decode().removeprefix("TOOL_VENDOR_")

    def on_message_complete(self):
        self.done = True


async def http1(broker, port, count, rng, outcomes):
    """Each connection makes a few dozen requests."""
    trust, weights = ssl.create_default_context(cafile=broker.ca), [kind[0] for kind in KINDS.values()]
    while count:
        reader, writer = await asyncio.open_connection(*broker.address)
        writer.write(b"CONNECT api.test:%d HTTP/1.1\r\n\r\n" % port)
        await reader.readuntil(b"\r\n\r\n")
        await writer.start_tls(trust, server_hostname="api.test")
        for kind in rng.choices(list(KINDS), weights, k=min(count, rng.randrange(1, 200))):
            writer.write(KINDS[kind][1][:-4])
            if kind == "flip":  # so that a reload can fall between its head and the end of its body
                await asyncio.sleep(0.02)
            writer.write(KINDS[kind][1][-4:])
            parser = httptools.HttpResponseParser(verdict := Verdict())
            while not verdict.done:
                parser.feed_data(await reader.read(2**20) or b"the connection was lost")
            outcomes[kind, verdict.code or str(parser.get_status_code())] += 1
            count -= 1
        writer.close()


def http2(broker, port, count):
    with client(broker, f"api.test:{port}", http2=True) as session:
        for _ in range(count // 10):
            answers = [
                session.send(headers={"Authorization": "Bearer scrydon_secret_key"}) for _ in range(10)
            ]
            assert {session.read(answer).status for answer in answers} == {200}
            session.answers.clear()


async def sockets(broker, port, count):
    trust = ssl.create_default_context(cafile=broker.ca)
    for _ in range(count):
        async with websockets.connect(f"wss://api.test:{port}/", proxy=broker.url, ssl=trust) as socket:
            await socket.send("hello")
            assert await socket.recv() == "hello"


async def echo(socket):
    async for message in socket:
        await socket.send(message)


async def churn(broker, policies):
    for turn in range(10**6):
        await asyncio.sleep(1)
        broker.write_policy(policies[turn % 2])
        if turn % 5 == 0:
            broker.process.send_signal(signal.SIGHUP)
            (broker.directory / "secret").write_text(os.urandom(20).hex())


async def soak(start, directory, seen, outcomes):
    context, loop = Authority(CA.chain, CA._key).context("api.test"), asyncio.get_running_loop()
    context.sni_callback = None
    context.set_alpn_protocols(["http/1.1"])
    port = (
        (await loop.create_server(lambda: Origin(seen), "127.0.0.1", 0, ssl=context))
        .sockets[0]
        .getsockname()[1]
    )
    other = (await websockets.serve(echo, "127.0.0.1", 0, ssl=context)).server.sockets[0].getsockname()[1]
    policy = policy_for(port, other, limits={"idle_timeout": "3s"})
    policy["allow"].insert(
        0, {"id": "few", "host": f"api.test:{port}", "paths": ["/budget"], "limits": {"requests": BUDGET}}
    )
    oauth = {"token_url": f"https://api.test:{port}/token", "client_id": "a"}
    policy["credentials"]["minted"] = {"from": {"env": "AWKWARD"}, "hosts": ["api.test"], "oauth2": oauth}
    policy["credentials"]["rotated"] = {"from": {"file": "secret"}, "hosts": ["api.test"], "lifetime": "30s"}
    policies = [
        policy | {"headers": {"forbid": ["x-flip"]}},
        policy | {"dlp": {"patterns": {"flip": r"FLIP-\d{6}"}}},
    ]
    (directory / "secret").write_text(os.urandom(20).hex())
    broker, samples = start(policies[1], directory=directory), []
    descriptors = lambda: len(os.listdir(f"/proc/{broker.process.pid}/fd"))  # noqa: E731
    at_start, churning, each = descriptors(), asyncio.create_task(churn(broker, policies)), REQUESTS // ROUNDS
    for number in range(ROUNDS):
        await asyncio.gather(
            *(
                http1(broker, port, each // CLIENTS, random.Random(f"{number} {n}"), outcomes)
                for n in range(CLIENTS)
            ),
            asyncio.to_thread(http2, broker, port, each // 500 * 10),
            sockets(broker, other, each // 1000),
        )
        outcomes["HTTP/2", "200"] += each // 500 * 10
        outcomes["WebSocket", "101"] += each // 1000
        readings = []
        for _ in range(50):  # the least counts, since the reloads go on, and each takes memory for a while
            readings.append(broker.memory("VmRSS"))
            await asyncio.sleep(0.1)
        await asyncio.to_thread(eventually, lambda: descriptors() <= at_start)  # once the pool has timed out
        samples.append((round(min(readings), 1), descriptors()))
    churning.cancel()
    return broker, samples


@pytest.mark.timeout(3600)
def test_soak(start, tmp_path):
    seen, outcomes = Counter(), Counter()
    broker, samples = uvloop.run(soak(start, tmp_path, seen, outcomes))
    total, reloads = outcomes.total(), broker.metric('policy_reloads_total{result="ok"}')
    print(f"\n{total:,} requests, {reloads:.0f} reloads, {seen[b'/token']} tokens minted")
    print("MiB resident and descriptors after each tenth:", samples)

    assert total >= REQUESTS
    assert {pair for pair in outcomes if pair[0] in KINDS} == {
        (kind, each) for kind in KINDS for each in KINDS[kind][2]
    }
    assert (outcomes["budget", "200"], seen[b"/budget"], seen[b"/flip"], seen["placeholder"]) == (
        BUDGET,
        BUDGET,
        0,
        0,
    )
    assert samples[-1][0] - samples[2][0] < 8
    with broker.audit_file.open() as log:
        ids = [json.loads(line)["requestId"] for line in log]
    assert len(ids) == len(set(ids)) == total
    subprocess.run([BIN / "egress-broker", "audit", "verify", broker.audit_file], check=True)
