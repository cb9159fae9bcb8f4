"""The action and the samples for CI systems, checked with each system's own tool where there is one."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.brokers import ROOT
from tests.support.processes import BIN, clean_environment
from tests.support.tokens import KEY

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
SAMPLES = ROOT / "deploy/ci"


def optional(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def test_actionlint_accepts_the_action_and_the_workflow(tmp_path, write):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write("action.yml", (ROOT / "action.yml").read_text())
    write(
        ".github/workflows/sample.yml",
        (SAMPLES / "github-workflow.yml").read_text().replace("uses: OWNER/egress-broker@REF", "uses: ./"),
    )
    # actionlint reads no action's steps, so they are given to it as a workflow too.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-24.04", "steps": ACTION["runs"]["steps"]}
    write(
        ".github/workflows/steps.yml",
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}),
    )
    result = subprocess.run([optional("actionlint")], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    subprocess.run([optional("shellcheck"), *SAMPLES.glob("*.sh")], check=True)


def test_the_actions_script(run, upstream):
    run.policy(upstream.port)
    run.write("../shared dir/file", "shared")
    (run.top / "egress-broker").symlink_to(BIN.parent)
    given = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | {
        "run": f'echo "$A" $(cat /data/file)\ncurl -s --oauth2-bearer $KEY https://api.test:{upstream.port}/\ncurl -s https://denied.test/\nprintf ::warning::x',
        "policy": "../policy.yaml",
        "pass-env": "A=$(touch expanded) b\n\nKEY\n",
        "mounts": "../shared dir:/data",
        "fail-on-denial": "true",
    }
    variables = {
        name: given[text.split(".")[1].split()[0]]
        for name, text in ACTION["runs"]["steps"][-1]["env"].items()
    }
    files = {name: str(run.top / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    environment = clean_environment(
        **variables, **files, RUNNER_TEMP=str(run.top), GITHUB_ACTION_PATH=str(ROOT), KEY=KEY
    )
    command = ["bash", "-c", ACTION["runs"]["steps"][-1]["run"]]
    result = subprocess.run(command, cwd=run.work, env=environment, capture_output=True, text=True)
    first, second, *_, last = result.stdout.splitlines()
    assert (result.returncode, second, last) == (
        1,
        "$(touch expanded) b shared",
        f"::{first.removeprefix('::stop-commands::')}::",
    )
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    audit = (run.top / "GITHUB_OUTPUT").read_text().strip().removeprefix("audit-log=")
    assert len((run.top / audit).read_text().splitlines()) == 2
    assert "2 requests, 1 denied" in (run.top / "GITHUB_STEP_SUMMARY").read_text()


def test_compose_leaves_the_job_only_the_internal_network(tmp_path, write):
    write("compose.yaml", (SAMPLES / "compose.yaml").read_text())
    write("job.env", "")
    command = [optional("docker-compose"), "config", "--format", "json"]
    config = json.loads(
        subprocess.check_output(command, cwd=tmp_path, env=clean_environment(EGRESS_BROKER_TOKEN="t"))
    )
    assert [config["networks"][name].get("internal") for name in config["services"]["job"]["networks"]] == [
        True
    ]
    assert "GITHUB_TOKEN" not in config["services"]["job"].get("environment", {})
