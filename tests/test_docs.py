"""The manual agrees with the product."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from broker.calls.catalog import load_catalog
from broker.calls.manifest import parse_manifest
from broker.chain.custom import load_addons
from broker.cli import main
from broker.policy.credentials import CREDENTIALS
from broker.policy.judge import FORBIDDEN_HEADERS
from broker.policy.load import load_policy
from broker.policy.model import Limits
from broker.scan.detectors import GROUPS
from tests.support.brokers import BIN, ROOT, clean_environment

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def samples(language):
    return [
        sample for text in PAGES.values() for sample in re.findall(rf"```{language}\n(.*?)```", text, re.S)
    ]


def options(*commands, group=main):
    """Each as all its spellings."""
    return [
        " ".join(each.opts)
        for name in commands
        for each in group.commands[name].params
        if each.opts[0][0] == "-"
    ]


def test_the_authoring_guide_works(cli, write):
    commands = re.search(r"```sh\n(.*?)```", PAGES["authoring.md"], re.S)[1].splitlines()
    results = [cli(*shlex.split(line, comments=True)[1:]) for line in commands]
    assert [result.returncode for result in results] == [0, 0, 0, 0, 1]
    write("sample.yaml", re.search(r"```yaml\n(.*?)```", PAGES["authoring.md"], re.S)[1])
    assert cli("test", "sample.yaml").stdout == "3 tests passed.\n"


def test_the_sidecar_guide_works(program, tmp_path):
    script = re.search(r"```sh\n(.*?)```", PAGES["sidecar.md"], re.S)[1]
    environment = clean_environment(PATH=f"{BIN}:{Path(program('jq')).parent}:/usr/bin:/bin")
    output = subprocess.check_output(
        ["bash", "-c", f"trap 'kill $!' EXIT\n{script}"], cwd=tmp_path, env=environment
    )
    assert b'"GITHUB_TOKEN": "scrydon_secret_github"' in output and b'"state":"destroyed"' in output


def test_policy_samples_load(tmp_path):
    assert samples("yaml")
    for sample in samples("yaml"):
        (tmp_path / "policy.yaml").write_text(sample if "version:" in sample else f"version: 1\n{sample}")
        assert load_policy(tmp_path / "policy.yaml")


def test_call_samples_load(tmp_path):
    (tmp_path / "tools.yaml").write_text(*samples("yaml tools"))
    assert load_catalog(tmp_path / "tools.yaml").extensions.keys() == {"tickets"}
    assert parse_manifest(*samples("yaml manifest")).clis.keys() == {"tk"}


def test_addon_samples_load(tmp_path):
    assert samples("python")
    for number, sample in enumerate(samples("python")):
        (tmp_path / f"sample{number}.py").write_text(sample)
        assert load_addons(tmp_path / f"sample{number}.py")[0].hooks


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("policy.md", [*Limits.__struct_fields__, *FORBIDDEN_HEADERS]),
        ("credentials.md", list(CREDENTIALS.schema["additionalProperties"]["properties"])),
        ("scanning.md", list(GROUPS)),
        ("running.md", options("serve", "env")),
        ("authoring.md", options("init", "learn", "check", "explain", "test", "diff")),
        ("ci.md", options("run")),
        ("calls.md", options("call")),
        ("sidecar.md", options("host")),
        ("observability.md", options(*main.commands["audit"].commands, group=main.commands["audit"])),
    ],
)
def test_every_name_is_documented(page, names):
    assert [
        name
        for name in names
        if not re.search(rf"[` ](?:{'|'.join(map(re.escape, name.split()))})[` ]", PAGES[page])
    ] == []
