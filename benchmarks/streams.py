"""Clients for what `hey` cannot do. Each checks every answer, and returns seconds."""

import asyncio
import json
import subprocess
import time
from pathlib import Path
from statistics import median, quantiles

import grpc
from websockets.asyncio.client import connect

from benchmarks.clients import Workload, client, hey, trusting, tunnel
from benchmarks.echo import EVENTS, GRPC_PORT, HTTP_PORT
from benchmarks.proxies import Proxy


def websocket_cpu(proxy: Proxy, message: bytes, count: int) -> float:
    """For a message and its echo."""
    text, through = message.decode(), f"http://127.0.0.1:{proxy.port}"
    url, trust = f"wss://localhost:{HTTP_PORT}/websocket", trusting(proxy.ca.read_text())

    async def echoes() -> float:  # the threaded client shares a TLS socket between threads, and can crash
        async with connect(url, ssl=trust, proxy=through, compression=None, max_size=None) as websocket:
            before = proxy.cpu_seconds()
            for _ in range(count):
                await websocket.send(text)
                assert await asyncio.wait_for(websocket.recv(), 60) == text
            return (proxy.cpu_seconds() - before) / count

    return asyncio.run(echoes())


def grpc_cpu(proxy: Proxy, message: bytes, count: int) -> float:
    """For a call with one message each way."""
    trust = grpc.ssl_channel_credentials(proxy.ca.read_bytes())
    options = [("grpc.http_proxy", f"http://127.0.0.1:{proxy.port}")]
    with grpc.secure_channel(f"localhost:{GRPC_PORT}", trust, options) as channel:
        say = channel.unary_unary("/echo/Say")
        say(message, timeout=60)
        before = proxy.cpu_seconds()
        assert all(say(message, timeout=60) == message for _ in range(count))
        return (proxy.cpu_seconds() - before) / count


def event_delay(proxy: Proxy, upstream_ca: Path) -> float:
    """The median time that an event takes, less what it takes with no proxy."""
    through = tunnel(f"127.0.0.1:{proxy.port}", proxy.ca.read_text(), HTTP_PORT)
    direct = type(through)("localhost", HTTP_PORT, context=trusting(upstream_ca.read_text()))
    medians = []
    for connection in (through, direct):
        connection.request("GET", "/events")
        lines = filter(bytes.strip, connection.getresponse())
        delays = [time.monotonic() - json.loads(line.removeprefix(b"data:"))["sent"] for line in lines]
        assert len(delays) == EVENTS
        medians.append(median(delays))
        connection.close()
    return medians[0] - medians[1]


def tail_latency(proxy: Proxy, upload: Workload, directory: Path, port: int) -> float:
    """The 99th percentile of small requests, one after another, while `upload` runs."""
    send, times = client(f"127.0.0.1:{proxy.port}", proxy.ca.read_text(), port, proxy.token), []
    send()
    with subprocess.Popen(hey(proxy, upload, port), cwd=directory, stdout=subprocess.PIPE, text=True) as load:
        while load.poll() is None:
            began = time.perf_counter()
            assert send() == 200
            times.append(time.perf_counter() - began)
            time.sleep(0.002)
        assert f"[200]\t{upload.requests} responses" in load.stdout.read()
    return quantiles(times, n=100, method="inclusive")[-1]
