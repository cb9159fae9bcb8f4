"""CPU per HTTPS request: the broker with every control on, beside mitmdump with no addon."""

import argparse
import re
import ssl
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import rig


class Workload(NamedTuple):
    name: str
    size: int
    requests: int
    clients: int = 8
    keep_alive: bool = True
    upload: bool = False
    http2: bool = False


WORKLOADS = [
    Workload("1 KiB, keep-alive", 2**10, 4000),
    Workload("64 KiB", 2**16, 2000),
    Workload("10 MiB download", 10 * 2**20, 40, clients=2),
    Workload("New TLS connection", 2**10, 400, keep_alive=False),
    Workload("1 MiB upload", 2**20, 100, clients=2, upload=True),
    Workload("1 KiB, HTTP/2", 2**10, 1000, http2=True),
]


def measure(proxy: rig.Proxy, load: Workload, directory: Path, port: int) -> float:
    """Seconds of the proxy's CPU per request. Stops unless every response is right."""
    command = rig.pinned(rig.OTHER_CORE, rig.program("hey"), "-n", load.requests, "-c", load.clients)
    command += ["-x", f"http://127.0.0.1:{proxy.port}", "-H", f"Authorization: Bearer {proxy.token}"]
    command += ["-h2"] if load.http2 else []
    command += [] if load.keep_alive else ["-disable-keepalive"]
    command += ["-m", "POST", "-T", "application/json", "-D", str(load.size)] if load.upload else []
    # hey would send the port as part of its SNI, which is not a host name.
    command += ["-host", "127.0.0.1", f"https://127.0.0.1:{port}/{'upload' if load.upload else load.size}"]
    before = proxy.cpu_seconds()
    report = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    spent = proxy.cpu_seconds() - before
    total = load.requests * (2 if load.upload else load.size)
    if not (re.search(rf"\[200\]\s+{load.requests} responses", report) and f"\t{total} bytes" in report):
        sys.exit(f"{proxy.name} gave wrong responses for {load.name}:\n{report}")
    return spent / load.requests


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is reported")
    rounds = parser.parse_args().rounds
    optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    print(
        f"CPython {sys.version.split()[0]}{', optimised build' if optimised else ''}, {ssl.OPENSSL_VERSION}\n"
    )
    print("| Workload | egress-broker | mitmdump | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with (
            rig.upstream(directory) as port,
            rig.broker(directory) as ours,
            rig.mitmdump(directory) as theirs,
        ):
            for load in WORKLOADS:
                (directory / str(load.size)).write_bytes(rig.json_document(load.size))
                # The proxies take turns, and the first round warms them up.
                runs = [
                    [measure(p, load, directory, port) for p in (ours, theirs)] for _ in range(rounds + 1)
                ]
                mine, other = map(statistics.median, zip(*runs[1:], strict=True))
                print(
                    f"| {load.name} | {mine * 1e6:,.0f} µs | {other * 1e6:,.0f} µs | {mine / other:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
