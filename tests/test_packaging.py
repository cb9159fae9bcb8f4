"""The wheel holds everything that the product needs outside a checkout."""

import os
import subprocess
import sys
import zipfile

from tests.support.brokers import BIN, ROOT


def test_the_demo_runs_from_the_wheel_alone(tmp_path):
    subprocess.run([BIN / "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    assert {
        "addons/load.py",
        *(str(file.relative_to(ROOT)) for file in ROOT.glob("policies/**/*.yaml")),
    } <= names
    script = "import broker.cli, broker.demo, addons; print(broker.demo.POLICY, addons.__file__); broker.cli.demo([])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert [path.startswith(str(tmp_path)) for path in printed.split()[:2]] == [True, True]
    assert "TOOL_VENDOR_DLP_BLOCKED" in printed
