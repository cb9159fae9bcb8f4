"""The manual's pages and fenced blocks. The words after a block's opening fence say how it is checked.

sh               Run, after the page's earlier ones, beside the README's policy.yaml. A line may end in
                 `# prints TEXT` or `# exits with N`; any other failure of a command fails the test.
json, http       What the sh block before it prints. "…" stands for any text.
yaml             A policy, with `version` optional. It must have no warning, and its tests must pass.
file=NAME        After the language: also saved under that name, for the page's sh blocks to use.
sh not-run       Needs Docker or a cluster, and so is only parsed.
yaml manifest, yaml tools, text diagram    Each has a test of its own.
"""

import re
from typing import NamedTuple

from tests.support.brokers import ROOT

PAGES = {
    str(file.relative_to(ROOT)): file.read_text()
    for file in [
        ROOT / "README.md",
        ROOT / "CONTRIBUTING.md",
        ROOT / "SECURITY.md",
        *sorted(ROOT.glob("docs/*.md")),
    ]
}
_FENCED = re.compile(
    r"^(?P<fence> *(?:```+|~~~+))(?P<info>.*?)(?: file=(?P<file>\S+))?\n(?P<text>(?s:.*?))^(?P=fence)$", re.M
)


class Block(NamedTuple):
    page: str
    line: int
    kind: str
    file: str | None
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


BLOCKS = [
    Block(page, text.count("\n", 0, match.start()) + 1, match["info"], match["file"], match["text"])
    for page, text in PAGES.items()
    for match in _FENCED.finditer(text)
]


def blocks(kind, page=None):
    return [block for block in BLOCKS if block.kind == kind and page in (None, block.page)]


def prose(page):
    return _FENCED.sub("", PAGES[page])
