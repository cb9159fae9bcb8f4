"""Load from `hey`, and single requests from Python. Only right responses count."""

import http.client
import re
import ssl
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import rig
from benchmarks.proxies import PLACEHOLDER, Proxy


class Workload(NamedTuple):
    name: str
    file: str  # what is downloaded, or with `upload`, sent
    requests: int
    clients: int = 8
    upload: bool = False
    options: Sequence[str] = ()  # for hey
    status: int = 200
    host: str = "localhost"


def hey(proxy: Proxy, load: Workload, port: int) -> list[str]:
    command = rig.pinned(
        rig.OTHER_CORE, rig.program("hey"), "-n", load.requests, "-c", load.clients, "-t", 120
    )
    command += ["-x", f"http://127.0.0.1:{proxy.port}"]
    command += ["-H", f"Authorization: Bearer {proxy.token}"] if proxy.token else []
    command += ["-m", "POST", "-T", "application/json", "-D", load.file] if load.upload else []
    # hey would send the port as part of its SNI, which is not a host name.
    return [
        *command,
        *load.options,
        "-host",
        load.host,
        f"https://{load.host}:{port}/{'upload' if load.upload else load.file}",
    ]


def cpu_per_request(proxy: Proxy, load: Workload, directory: Path, port: int) -> float:
    before = proxy.cpu_seconds()
    report = subprocess.run(
        hey(proxy, load, port), cwd=directory, capture_output=True, text=True, check=True
    ).stdout
    spent = proxy.cpu_seconds() - before
    total = load.status == 200 and load.requests * (
        2 if load.upload else (directory / load.file).stat().st_size
    )
    if not re.search(rf"\[{load.status}\]\s+{load.requests} responses", report) or (
        total and f"\t{total} bytes" not in report
    ):
        sys.exit(f"{proxy.name} gave wrong responses for {load.name}:\n{report}")
    return spent / load.requests


def in_turns[T](contenders: Sequence[T], measure: Callable[[T], float], rounds: int) -> list[float]:
    """The median for each, after one round to warm up."""
    runs = [list(map(measure, contenders)) for _ in range(rounds + 1)]
    return list(map(median, zip(*runs[1:], strict=True)))


def trusting(ca: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca)
    return context


def tunnel(proxy: str, ca: str, upstream_port: int) -> http.client.HTTPSConnection:
    connection = http.client.HTTPSConnection(proxy, context=trusting(ca), timeout=60)
    connection.set_tunnel("localhost", upstream_port)
    return connection


def client(proxy: str, ca: str, upstream_port: int, token: str = PLACEHOLDER) -> Callable[..., int]:
    connection = tunnel(proxy, ca, upstream_port)

    def send(path: str = "/small", body: bytes | None = None) -> int:
        connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        response.read()
        return response.status

    return send
