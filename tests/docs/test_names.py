"""The manual names what the product has, and its links lead somewhere."""

import json
import os
import re

import pytest

from broker.cli import main
from broker.policy.judge import FORBIDDEN_HEADERS
from broker.scan.detectors import GROUPS
from tests.docs.manual import PAGES, prose
from tests.support.brokers import ROOT

SCHEMA = json.loads((ROOT / "policies/policy.schema.json").read_text())
GUIDES = [page for page in PAGES if page not in ("docs/performance.md", "docs/evidence.md")]


def keys_in(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from keys_in(part)


def options_of(group):
    for command in (group.get_command(None, name) for name in group.list_commands(None)):
        yield from (name for option in command.params for name in option.opts)
        if hasattr(command, "commands"):
            yield from options_of(command)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link):
    path, _, anchor = link.partition("#")
    return (ROOT / path).exists() and (not anchor or anchor in anchors(os.path.normpath(path)))


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        pytest.param(
            ["policy", "credentials", "scanning", "authoring"], set(keys_in(SCHEMA)), id="policy keys"
        ),
        pytest.param(["policy"], FORBIDDEN_HEADERS, id="forbidden headers"),
        pytest.param(
            ["policy"],
            {file.stem.removesuffix("-write") for file in ROOT.glob("policies/presets/*.yaml")},
            id="presets",
        ),
        pytest.param(["scanning"], GROUPS, id="detectors"),
    ],
)
def test_every_name_is_documented(pages, names):
    text = "".join(PAGES[f"docs/{page}.md"] for page in pages)
    assert names
    assert [
        name for name in names if not re.search(rf"`{re.escape(name)}`|\b{re.escape(name)}: ", text)
    ] == []


def test_every_option_in_the_prose_exists():
    named = {name for page in GUIDES for name in re.findall(r"`(--[a-z-]+)", prose(page))}
    assert named - set(options_of(main)) == {"--help", "--security-opt"}  # the last is Docker's


def test_every_make_target_exists():
    named = {name for page in PAGES for name in re.findall(r"`make ([a-z-]+)", prose(page))}
    assert named
    assert named <= set(re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split())


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]
    whole = [page + link if link[0] == "#" else os.path.join(os.path.dirname(page), link) for link in links]
    assert [link for link in whole if not leads_somewhere(link)] == []


def test_pages_that_the_source_cites():
    files = [
        file
        for folder in ("addons", "broker", "deploy")
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    ]
    cited = {
        link for file in files for link in re.findall(r"(?<![\w/])docs/\w+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert cited
    assert [link for link in cited if not leads_somewhere(link)] == []
