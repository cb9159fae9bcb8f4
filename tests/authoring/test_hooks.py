"""The pre-commit hooks, run as pre-commit runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.slow

HOOKS = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
GOOD = """version: 1
allow: [api.test]
tests:
  - {name: reads, request: {method: GET, url: "https://api.test/"}, expect: allow}
"""
BAD = {"check": GOOD.replace("allow:", "alow:"), "test": GOOD.replace("[api.test]", "[other.test]")}


@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook["id"])
def test_a_hook_passes_a_good_policy_and_stops_a_bad_one(hook, tmp_path):
    program, name = hook["entry"].split()
    assert re.search(hook.get("files", ""), "policy.yaml")
    files = ["policy.yaml"] if hook.get("pass_filenames", True) else []
    command = [Path(sys.executable).with_name(program), name, *hook.get("args", []), *files]
    for policy, status in ((GOOD, 0), (BAD[name], 1)):
        (tmp_path / "policy.yaml").write_text(policy)
        assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == status
