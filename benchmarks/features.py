"""What each optional feature adds to a request, and how long a tool call takes."""

import contextlib
import os
import secrets
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import bodies, proxies, rig, sandboxes, tables
from benchmarks.clients import Workload, cpu_per_request, in_turns
from broker.client import Client, Run

LOADS = [Workload("1 KiB download", "small", 1200), Workload("64 KiB prompt upload", "prompt", 60, 2, True)]
TOOLS = Path(__file__).parents[1] / "deploy/tools/tools.yaml"
ISSUE = "https://github.com/cli/cli/issues/1"


def policies(port: int) -> dict[str, dict]:
    """Each is what it changes in the usual policy."""
    host = f"localhost:{port}"

    def credential(source: str = "KEY", **settings: object) -> dict:
        return {"credentials": {"key": {"from": {"env": source}, "hosts": ["localhost"], **settings}}}

    os.environ["CLIENT_SECRET"] = secrets.token_urlsafe(30)
    aws = {"key_id": rig.KEY_ID, "services": ["s3"], "regions": ["eu-west-1"]}
    return {
        "Plain": {},
        "Method rules": {"deny": [{"host": "localhost", "methods": ["DELETE"]}]},
        "Stamped, exclusive": credential(stamp=True, exclusive=True),
        "Minted": credential(
            "CLIENT_SECRET", oauth2={"token_url": f"https://{host}/token", "client_id": "a"}
        ),
        "Signed for AWS": credential(aws=aws, stamp=True),
        "`redact`": {"allow": [{"host": host, "dlp": {"action": "redact"}}]},
        "`pii`": {
            "allow": [{"host": host, "dlp": {"action": "report"}}],
            "dlp": {"detect": ["secrets", "pii"]},
        },
    }


def requests(directory: Path, port: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        running = []
        for name, changes in policies(port).items():
            stamps = changes.get("credentials", {}).get("key", {}).get("stamp")
            file = proxies.write_policy(directory, port, **changes).rename(directory / f"{len(running)}.yaml")
            proxy = stack.enter_context(proxies.broker(directory, port, file, name))
            running.append(replace(proxy, token="") if stamps else proxy)
        cpu = partial(cpu_per_request, directory=directory, port=port)
        columns = [in_turns(running, partial(cpu, load=load), rounds) for load in LOADS]
    print(f"\n| Policy | {' | '.join(load.name for load in LOADS)} |\n|---|{'---|' * len(LOADS)}")
    for row, proxy in enumerate(running):
        cells = (f"{column[row] * 1e6:,.0f} µs ({column[row] / column[0]:.2f})" for column in columns)
        print(f"| {proxy.name} | {' | '.join(cells)} |")


def calls(directory: Path, rounds: int) -> None:
    """The example tool, which reads a URL and sends nothing."""
    (directory / "base.yaml").write_text("version: 1")
    os.environ["GITHUB_TOKEN"], text = rig.SECRET, f'{{"url": "{ISSUE}"}}'
    run = partial(subprocess.run, check=True, cwd=directory, capture_output=True)
    with (
        sandboxes.host(directory, "--tools", str(TOOLS), "--ledger", "calls.db"),
        Client(f"unix:{directory}/control") as client,
    ):

        def by_api() -> None:
            assert not client.call(
                "github/parse", {"url": ISSUE}, run=Run(["*"]), call_id=secrets.token_hex()
            ).is_error

        command = [rig.BIN / "egress-broker", "call", "--tools", TOOLS, "--ledger", "own.db", "github/parse"]
        ways = {"Through `host`": by_api, "By `call`": partial(run, [*command, "--input", text])}

        def seconds(way: str) -> float:
            time.sleep(0.1)  # a spare is replaced meanwhile
            began = time.perf_counter()
            ways[way]()
            return time.perf_counter() - began

        timings = in_turns(list(ways), seconds, rounds)
    print("\n| Tool call | On the clock |\n|---|---|")
    for way, taken in zip(ways, timings, strict=True):
        print(f"| {way} | {taken * 1000:.0f} ms |")


def main() -> None:
    rounds = tables.options("benchmarks.features", __doc__, optional=[]).rounds
    with rig.workspace() as (directory, port):
        (directory / "small").write_bytes(bodies.json_document(2**10))
        (directory / "prompt").write_bytes(bodies.prompt(2**16))
        requests(directory, port, rounds)
        calls(directory, rounds)


if __name__ == "__main__":
    main()
