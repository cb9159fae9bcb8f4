"""The wheel holds everything that the product needs outside a checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.brokers import ROOT, eventually
from tests.support.processes import BIN, clean_environment

pytestmark = pytest.mark.slow

ISSUE = {"url": "https://github.com/a/b/issues/7"}
PARSED = {"repository": "a/b", "number": 7}
CLIENT = f"""
import json
from broker.client import Client, Run
with Client("unix:control") as client:
    print(json.dumps(client.call("github/parse", {ISSUE}, run=Run(["*"])).output))
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="calls need Linux")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """That of an environment with the wheel and this one's dependencies, but no way to import from the clone."""
    top = tmp_path_factory.mktemp("wheel")
    subprocess.run([BIN / "hatchling", "build", "-t", "wheel", "-d", top], cwd=ROOT, check=True)
    venv.create(top / "venv", symlinks=True)
    site = next(top.glob("venv/lib/*/site-packages"))
    with zipfile.ZipFile(next(top.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    # Python reads no .pth file in a folder that is added so, and the editable install is one.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return top / "venv/bin/python"


@pytest.fixture
def installed(python, tmp_path):
    shutil.copytree(ROOT / "deploy/tools", tmp_path, dirs_exist_ok=True)
    return lambda *arguments: subprocess.check_output(
        [python, *arguments], cwd=tmp_path, env=clean_environment(), text=True
    )


def test_the_data_files_are_there(python, installed):
    site = Path(installed("-c", "import broker; print(*broker.__path__)").strip()).parent
    assert site.is_relative_to(python.parents[1])
    needed = [ROOT / "addons/load.py", *ROOT.glob("policies/**/*.yaml")]
    assert [file for file in needed if not (site / file.relative_to(ROOT)).exists()] == []


def test_the_demo(installed):
    assert "TOOL_VENDOR_DLP_BLOCKED" in installed("-m", "broker", "demo")


@needs_linux
def test_call(installed):
    options = ["--tools", "tools.yaml", "--ledger", "calls.db", "--input", json.dumps(ISSUE)]
    assert json.loads(installed("-m", "broker", "call", "github/parse", *options))["output"] == PARSED


@needs_linux
def test_host_and_its_client(python, installed, tmp_path):
    options = [
        "--control",
        "unix:control",
        "--tools",
        "tools.yaml",
        "--ledger",
        "calls.db",
        "--audit",
        "audit.jsonl",
    ]
    with subprocess.Popen(
        [python, "-m", "broker", "host", *options], cwd=tmp_path, env=clean_environment()
    ) as host:
        try:
            eventually(lambda: (tmp_path / "control").exists() or host.poll())
            assert json.loads(installed("-c", CLIENT)) == PARSED
        finally:
            host.kill()
