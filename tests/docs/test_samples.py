"""Every fenced block in the manual is run or, where it cannot be, parsed."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from addons import chain
from addons.budget import Budget
from broker.calls.catalog import load_catalog
from broker.calls.manifest import parse_manifest
from tests.docs import island
from tests.docs.manual import BLOCKS, blocks
from tests.support.brokers import ROOT
from tests.support.processes import BIN, clean_environment
from tests.support.tokens import KEY

SHOWN = {command: shown for command, shown in itertools.pairwise(BLOCKS) if shown.kind in ("json", "http")}
# All that each page's commands may send. The other pages' send nothing.
SENT = {
    "README.md": [["GET", "api.github.com/user", f"Bearer {KEY}"]],
    "docs/running.md": [["GET", "api.github.com/user", f"Bearer {KEY}"]],
    "docs/calls.md": [["GET", "api.github.com/repos/cli/cli/issues/1", f"Bearer {KEY}"]],
    "docs/authoring.md": [["GET", "example.com/", None]],
}


def is_checked(block):
    commands = blocks("sh", block.page)
    if block.kind == "python":
        return block.file and any(block.file in command.text for command in commands)
    if block.kind in ("json", "http"):
        return block in map(SHOWN.get, commands)
    return block.kind in ("sh", "sh not-run", "yaml", "yaml manifest", "yaml tools", "text diagram")


def test_no_block_goes_unchecked():
    assert [str(block) for block in BLOCKS if not is_checked(block)] == [], "see tests/docs/manual.py"


def run_on_an_island(commands, folder):
    """Runs the blocks in one shell, in `folder/work`. Gives what each printed."""
    script = "set -e\n"
    for number, command in enumerate(commands):
        text = re.sub(
            r"(?m)^(.*) # exits with (\d+)$", r"status=0; \1 || status=$?; test $status = \2", command.text
        )
        script += f"{{\n{text}}} > ../printed{number}\n"
    environment = clean_environment(
        PATH=f"{BIN}:{os.environ['PATH']}", HOME=str(folder / "home"), GITHUB_TOKEN=KEY
    )
    for name in ("XDG_STATE_HOME", "GITHUB_STEP_SUMMARY"):
        environment.pop(name, None)
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", island.__file__, folder, "bash", "-c", script],
            cwd=folder / "work",
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        )
    try:
        process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the servers that the page left running
    printed = [file.read_text() for file in sorted(folder.glob("printed*"))]
    log = (folder / "log").read_text()
    assert process.returncode == 0 and "Traceback" not in log, (
        f"{commands[len(printed) - 1]}\n{printed}\n{log}"
    )
    return printed


def assert_shows(shown, printed):
    """Layout, ids and durations may differ."""

    def plain(text):
        text = re.sub(r"[0-9a-f-]{36}|(?<=\"durationMs\":) ?[\d.]+", "0", text)
        return re.sub(r"\s", "", text)

    assert re.fullmatch(re.escape(plain(shown.text)).replace("…", '[^"]+'), plain(printed)), (
        f"{shown}\n{printed}"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")
@pytest.mark.parametrize("page", dict.fromkeys(block.page for block in blocks("sh")))
@pytest.mark.slow
def test_commands(page, program, write, tmp_path):
    program("curl"), program("jq")
    for block in BLOCKS:
        if block.file and block.page in ("README.md", page):
            write(f"work/{block.file}", block.text)
    shutil.copytree(ROOT / "deploy", tmp_path / "work/deploy")
    (tmp_path / "home").mkdir()

    commands = blocks("sh", page)
    for command, printed in zip(commands, run_on_an_island(commands, tmp_path), strict=True):
        assert KEY not in printed
        for text in re.findall(r" # prints (.*)", command.text):
            assert text in printed, str(command)
        if command in SHOWN:
            assert_shows(SHOWN[command], printed)
    assert list(map(json.loads, (tmp_path / "seen.jsonl").read_text().splitlines())) == SENT.get(page, [])


@pytest.mark.parametrize("block", blocks("sh not-run"), ids=str)
def test_commands_that_need_docker_or_a_cluster(block):
    assert re.search(r"(?m)^(docker|kubectl) ", block.text), "this block could be run"
    assert subprocess.run(["bash", "-n"], input=block.text, text=True).returncode == 0
    assert [path for path in re.findall(r"deploy/\S+", block.text) if not (ROOT / path).exists()] == []


def test_policies(cli, write):
    files = [
        write(
            f"{Path(block.page).stem}-line-{block.line}.yaml",
            block.text if block.text.startswith("version:") else f"version: 1\n{block.text}",
        )
        for block in blocks("yaml")
    ]
    assert cli("check", "--strict", *files).stdout == f"Checked {len(files)} files: no problems.\n"
    assert re.fullmatch(r"\d+ tests passed\.\n", printed := cli("test", *files).stdout), printed


@pytest.mark.parametrize("block", blocks("yaml manifest"), ids=str)
def test_manifests(block):
    assert parse_manifest(block.text).tools


@pytest.mark.parametrize("block", blocks("yaml tools"), ids=str)
def test_tools_files(block, write):
    assert load_catalog(write("tools.yaml", block.text)).extensions


def test_the_one_diagram_has_the_addons_in_their_order():
    (diagram,) = blocks("text diagram")
    addons = chain([], Budget, is_own=None, clock=None)
    names = [getattr(addon, "name", "resolve") for addon in addons]
    assert [word for word in re.findall(r"\w+", diagram.text) if word in names] == names
