"""How well outbound DLP does, with default settings, through the real chain and with no network.

With no arguments: recall on generated tokens. With files or folders: which files would be denied.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tests.support import encodings
from tests.support.offline import Offline
from tests.support.tokens import all_tokens

LARGEST = 64 * 2**20  # the default request_bytes


def hidden(token: bytes, rng: random.Random) -> Iterator[tuple[str, str, dict]]:
    """(group, description, request) for each encoding and place."""
    for name, encode in encodings.ENCODINGS.items():
        for place, put in encodings.IN_BODY.items():
            yield "Each encoding, in each kind of body", f"{name} in {place}", put(encode(token))
    for name in ("plain", *encodings.INLINE):
        for place, put in encodings.IN_HEAD.items():
            yield (
                "Each one-line encoding, in each part of the head",
                f"{name} in {place}",
                put(encodings.encode([name], token)),
            )
    for _ in range(100):
        names = encodings.nested(rng)
        yield (
            "Three encodings, chosen at random",
            " in ".join(names),
            {"body": encodings.encode(names, token)},
        )


def is_sendable(request: dict, record: dict) -> bool:
    """Not everything can be written everywhere: a host name has no room for a private key."""
    malformed = record.get("code", "").endswith(("DESTINATION_DENIED", "PROTOCOL_INVALID"))
    return not malformed or ("body" in request and "trailers" not in request)


def recall(chain: Offline, seed: int, rounds: int) -> int:
    rng, sent, found = random.Random(seed), Counter[str](), Counter[str]()
    for detector, token in (pair for _ in range(rounds) for pair in all_tokens(rng)):
        for group, description, request in hidden(token.encode(), rng):
            record = chain.send(**request)
            if is_sendable(request, record):
                sent[group] += 1
                if record.get("code") == "TOOL_VENDOR_DLP_BLOCKED":
                    found[group] += 1
                else:
                    print(f"missed {detector}: {description}", file=sys.stderr)
    print("| Tokens | Sent | Blocked |\n|---|---|---|")
    for group, count in sent.items():
        print(f"| {group} | {count:,} | {found[group]:,} |")
    return sent != found


def denials(chain: Offline, roots: list[Path]) -> int:
    files = size = denied = 0
    began = time.process_time()
    for file in (file for root in roots for file in (sorted(root.rglob("*")) if root.is_dir() else [root])):
        if file.is_file() and not file.is_symlink() and 0 < file.stat().st_size <= LARGEST:
            record = chain.send(body=file.read_bytes())
            files, size = files + 1, size + file.stat().st_size
            if record["decision"] == "deny":
                denied += 1
                print(f"{file}: {record['planeReason']}", flush=True)
    speed = size / 1e6 / (time.process_time() - began)
    print(f"{denied} of {files:,} files denied, in {size / 1e6:,.0f} MB at {speed:.0f} MB/s")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5, help="tokens of each format")
    parser.add_argument("--detect", nargs="+", default=["secrets"], help="as in a policy")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        chain = Offline(Path(name), dlp={"detect": options.detect})
        return denials(chain, options.paths) if options.paths else recall(chain, options.seed, options.rounds)


if __name__ == "__main__":
    sys.exit(main())
