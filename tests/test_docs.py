"""The manual agrees with the product."""

import re

import pytest

from broker.chain.custom import load_addons
from broker.cli.serve import serve
from broker.policy.judge import FORBIDDEN_HEADERS
from broker.policy.load import load_policy
from broker.policy.model import Limits
from broker.scan.detectors import GROUPS
from tests.support.brokers import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def samples(language):
    return [
        sample for text in PAGES.values() for sample in re.findall(rf"```{language}\n(.*?)```", text, re.S)
    ]


def test_policy_samples_load(tmp_path):
    assert samples("yaml")
    for sample in samples("yaml"):
        (tmp_path / "policy.yaml").write_text(sample if "version:" in sample else f"version: 1\n{sample}")
        assert load_policy(tmp_path / "policy.yaml")


def test_addon_samples_load(tmp_path):
    assert samples("python")
    for number, sample in enumerate(samples("python")):
        (tmp_path / f"sample{number}.py").write_text(sample)
        assert load_addons(tmp_path / f"sample{number}.py")[0].hooks


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("policy.md", [*Limits.__slots__, *FORBIDDEN_HEADERS]),
        ("scanning.md", list(GROUPS)),
        ("running.md", [parameter.opts[0] for parameter in serve.params]),
    ],
)
def test_every_name_is_documented(page, names):
    assert [name for name in names if not re.search(rf"[` ]{re.escape(name)}[` ]", PAGES[page])] == []
