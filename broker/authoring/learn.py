"""Drafts rules and tests from audit records.

The sandbox chose every host and path in them, so nothing in a record may act as a wildcard or as YAML.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from broker.authoring.generalise import patterns_for
from broker.authoring.writing import Block, host_text, to_yaml
from broker.chain.messages import method_after_redirect
from broker.chain.record import MAX_PATH
from broker.codes import Code, Denial
from broker.observe.records import Record
from broker.observe.text import counted, printable
from broker.policy import paths
from broker.policy.addresses import Reach, as_address, reach_of
from broker.policy.hosts import Target, join_authority, parse_url
from broker.policy.judge import NOT_LISTED, HostIndex, Judge
from broker.policy.model import PLACEHOLDER_PREFIX, Policy
from broker.policy.rules import METHODS
from broker.scan.detectors import GROUPS
from broker.scan.findings import BOUND

_LISTED = 20
_MASKED = re.compile(rf"\[(?:{'|'.join([*GROUPS, BOUND, 'unscannable'])})\]")
_UNSPELLABLE = re.compile(r"[\x00-\x20\x7f<#?\ufffd]")


class Draft:
    def __init__(self, style: str, base: Policy | None, *, denied: bool) -> None:
        """`style` is grouped, exact or none. With `denied`, what the allow list refused is learnt too."""
        self._style, self._base, self._denied = style, base, denied
        self._judge = Judge(base) if base else None
        self.records = 0
        self.seen: dict[Target, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._credentials: dict[str, set[str]] = defaultdict(set)
        self._left_out: Counter[str] = Counter()
        self._only_pointed_at: list[str] = []

    def learn(self, records: Iterable[Record]) -> None:
        requested, pointed_at = dict[tuple[str, str], None](), dict[tuple[str, str], None]()
        for record in records:
            if record.scheme is None and record.method in ("CALL", "DECISION"):
                continue  # a tool call's requests have records of their own
            self.records += 1
            unlisted = NOT_LISTED in record.plane_reason or record.code == Code.EGRESS_DENIED.text
            if record.code and not (unlisted and self._denied):
                hint = "; --denied would learn it" if unlisted else ""
                self._left_out[f"{record.method} {record.destination}: refused with {record.code}{hint}"] += 1
                if not record.sent:
                    continue
            elif record.redirect_target:  # the redirect is judged even if the client does not follow it
                status = 302 if record.code else record.status  # a denial's record has the broker's status
                pointed_at[method_after_redirect(record.method, status), record.redirect_target] = None
            url = f"{record.scheme}://{join_authority(record.host, record.port)}{record.path}"
            for method in (record.method, *record.overrides):
                requested[method, url] = None
            for name in record.credentials:
                if not self._base or name not in self._base.credentials:
                    self._credentials[name].add(record.host)
        origins = {target._replace(path="") for request in requested if (target := self._take(*request))}
        for method, url in pointed_at:
            if (target := self._take(method, url)) and target._replace(path="") not in origins:
                self._only_pointed_at.append(f"{method} {url}")

    def _take(self, method: str, url: str) -> Target | None:
        try:
            target = self._learnable(method, url)
            if self._judge:
                self._judge.request(method, target)
                return None
        except ValueError as error:
            self._left_out[f"{method} {url[:200]}: {error}"] += 1
            return None
        except Denial as denial:
            if denial.code is not Code.EGRESS_DENIED:
                self._left_out[f"{method} {url[:200]}: {denial.reason}"] += 1
                return None
        self.seen[target._replace(path="")]["GET" if method == "HEAD" else method].add(target.path)
        return target

    def _learnable(self, method: str, url: str) -> Target:
        try:
            target, _ = parse_url(url)
        except ValueError:
            raise ValueError("its host is masked or malformed") from None
        address, path = as_address(target.host), target.path
        if address and reach_of(address) in (Reach.LINK_LOCAL, Reach.NOT_A_HOST):
            raise ValueError("it is for a link-local address, such as a cloud's metadata service")
        if method not in METHODS:
            raise ValueError("a rule cannot name its method")
        if self._style == "none":
            return target._replace(path="/")
        if len(path) >= MAX_PATH or _MASKED.search(path):
            raise ValueError("the log masks part of its path")
        if (
            _UNSPELLABLE.search(url)
            or "*" in paths.literal_reading(path)
            or paths.has_dot_segment(paths.all_readings(path))
        ):
            raise ValueError("a pattern cannot spell its path")
        return target

    def _rules_and_tests(self) -> tuple[list[Block], list[dict[str, Any]]]:
        rules, tests = [], []
        base_rules = HostIndex(self._base.allow if self._base else ())
        for origin in sorted(self.seen, key=lambda origin: (origin.host, origin.port, origin.scheme)):
            methods_of: dict[str, list[str]] = defaultdict(list)
            for method, seen in sorted(self.seen[origin].items()):
                found = (
                    patterns_for(seen) if self._style == "grouped" else {path: path for path in sorted(seen)}
                )
                for pattern, path in found.items():
                    methods_of[pattern].append(method)
                    if PLACEHOLDER_PREFIX not in path:  # the draft has no credentials
                        tests.append({"request": f"{method} {origin.origin}{path}", "expect": "allow"})
            patterns_of: dict[tuple[str, ...], list[str]] = defaultdict(list)
            for pattern, methods in methods_of.items():
                patterns_of[tuple(methods)].append(pattern)
            # As a report-only broker did, when it forwarded the request.
            private = any(rule.settings.get("allow_private") for rule in base_rules.find(origin))
            for names, patterns in patterns_of.items():
                rule = Block(host=host_text(origin), methods=list(names))
                rule |= {"paths": patterns} if self._style != "none" else {}
                rule |= {"allow_private": True} if private else {}
                rules.append(rule)
            if "DELETE" not in self.seen[origin] and not self._base:
                tests.append({"request": f"DELETE {origin.origin}/", "expect": Code.EGRESS_DENIED.text})
        return rules, tests

    def _comments(self) -> Iterator[str]:
        yield f"Drafted from {counted(self.records, 'audit record')}."
        yield "It allows what the sandbox did, good or bad, so read every rule before you use it."
        if self._credentials:
            yield from ("", "These credentials were used. Say where each is read from:", "credentials:")
            for name, hosts in sorted(self._credentials.items()):
                source = f"{{env: {name.upper()}_TOKEN}}"
                yield f"  {name}: {{from: {source}, hosts: [{', '.join(sorted(hosts))}]}}"
        yield from _listing("Allowed only because a server redirected there:", self._only_pointed_at)
        yield from _listing("Left out:", [text for text, _ in self._left_out.most_common()])

    def text(self) -> str:
        rules, tests = self._rules_and_tests()
        heading = "".join(f"# {printable(line)}".rstrip() + "\n" for line in self._comments())
        return heading + "\n".join(
            [to_yaml({"version": 1}), to_yaml({"allow": rules}), to_yaml({"tests": tests})]
        )


def _listing(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield from ("", title, *(f"  {line}" for line in lines[:_LISTED]))
    if len(lines) > _LISTED:
        yield f"  and {len(lines) - _LISTED:,} more"
