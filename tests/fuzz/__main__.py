"""Runs each target under atheris, in a process of its own, and says what it found.

A target goes on after a failure, and the shortest input for each place that fails is kept.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

NAMES = (
    "policy patterns manifest tools urls http1 codings grpc methods engine search stream redactor"
    " placeholders aws foreign git log"
)
SLOWEST = 20  # seconds for one input, past which it counts as a hang


def fuzz(name: str, seconds: int, folder: Path) -> None:
    import atheris

    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    with atheris.instrument_imports(include=["broker"]):
        from tests.fuzz.targets import TARGETS
    target, shortest = TARGETS[name], {}
    for number, seed in enumerate(target.seeds()):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)

    def attempt(data: bytes) -> None:
        try:
            target.check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if len(data) < shortest.get(place, sys.maxsize):
                shortest[place] = len(data)
                (folder / f"finding-{place}").write_bytes(data)
                (folder / f"trace-{place}").write_text(traceback.format_exc())

    options = [f"-max_total_time={seconds}", f"-timeout={SLOWEST}", f"-artifact_prefix={folder}/finding-"]
    atheris.Setup([name, *options, "-max_len=4096", "-print_final_stats=1", str(folder / "corpus")], attempt)
    atheris.Fuzz()


def run(name: str, seconds: int, folder: Path) -> bool:
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for stale in [*folder.glob("finding-*"), *folder.glob("trace-*")]:
        stale.unlink()
    began = time.monotonic()
    process = multiprocessing.Process(target=fuzz, args=(name, seconds, folder))
    process.start()
    process.join()
    counted = re.search(rb"number_of_executed_units: (\d+)", (folder / "log").read_bytes())
    findings = sorted(folder.glob("finding-*"))
    took, executions = time.monotonic() - began, int(counted[1]) if counted else 0
    print(f"{name}: {executions:,} executions in {took:.0f} s, {len(findings)} found", flush=True)
    for finding in findings:
        print(f"  {finding}", flush=True)
    if process.exitcode or not executions:
        print(f"  it stopped early; see {folder / 'log'}", flush=True)
    return bool(executions) and not process.exitcode and not findings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: all of {NAMES}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument("--folder", type=Path, help="keeps findings, and the corpus for the next run")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(NAMES.split()):
        parser.error(f"unknown target {min(unknown)!r}; choose from: {NAMES}")
    if given.seconds < 1:
        parser.error("--seconds must be 1 or more")
    if not importlib.util.find_spec("atheris"):
        parser.error("fuzzing needs atheris; install it into this environment")
    folder = given.folder or Path(tempfile.mkdtemp(prefix="fuzz-"))
    multiprocessing.set_start_method("fork")  # the other methods cannot import a package's __main__ again
    passed = [run(name, given.seconds, folder / name) for name in given.targets or NAMES.split()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
