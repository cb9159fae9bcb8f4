"""Stray characters and other tools' syntax, in paths and patterns that load all the same."""

import re
from collections.abc import Iterator

from broker.policy.document import Node, Problem
from broker.policy.model import Rule
from broker.policy.paths import INVISIBLE

_IN_PATHS = (
    (re.compile(r",\s*/|\s/"), "list several paths as [/a, /b]"),
    (re.compile(rf"[\s,]\Z|{INVISIBLE.pattern}"), "remove it"),
    (re.compile(r"\$?\{[^/]*\}|<[^/]*>|(?<=/):\w+"), "write * for a segment that varies"),
    (
        re.compile(r"(?<=/)\.[*+](?=/|\$?\Z)|\[\^|\\[dw]|\([^/]*\||\$\Z"),
        "a path is no regular expression, so use * and **",
    ),
)
_IN_PATTERNS = (
    (re.compile(r"\A([\u2018\u201c]).*[\u2019\u201d]\Z"), "YAML quotes with a straight '"),
    (re.compile(r"\A(/).*/[gims]+\Z"), "leave out the slashes, and start with (?i) to ignore case"),
    (re.compile(r"(?<!\\)\\(\\[dws])[{+*]"), "write one backslash, except inside double quotes"),
)


def in_paths(rule: Rule) -> Iterator[Problem]:
    for pattern in rule.patterns:
        for expression, fix in _IN_PATHS:
            if found := expression.search(pattern):
                yield Problem(rule.place, f"{found[0]!r} in {pattern!r} is taken as plain text; {fix}")
                break


def in_patterns(root: Node) -> Iterator[Problem]:
    for side in ("dlp", "responses"):
        for name, (_, node) in root.at(side, "patterns").entries().items():
            for expression, fix in _IN_PATTERNS:
                if found := expression.search(str(node.value).strip()):
                    yield Problem(node.place, f"pattern {name!r} looks for {found[1]} in the traffic; {fix}")
