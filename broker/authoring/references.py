"""Checks the names that tests use. It reads nodes, so that it works whatever else is wrong."""

import os
from collections.abc import Iterator, Sequence

from broker.authoring.standins import StandIns
from broker.policy.document import Invalid, Node, Problem
from broker.policy.files import PATH, File
from broker.policy.model import Policy
from broker.policy.readers import suggest


def broken_references(
    tests: Sequence[Node], files: Sequence[File], policy: Policy | None
) -> Iterator[Problem]:
    """`policy` is None if `files` have errors."""
    roots = [file.root for file in files]
    stand_ins = StandIns(roots[0].at("credentials").entries(), policy.patterns if policy else None)
    rules = [rule for root in roots for kind in ("allow", "deny") for rule in root.at(kind).items()]
    written = {
        str(rule.at("id").value or rule.at("host").value or rule.value) for rule in rules if not policy
    }
    ids = {rule.id for rule in policy.allow + policy.deny} if policy else written

    for step in (step for case in tests for step in case.at("steps").items() or [case]):
        name = (rule := step.at("rule")).value
        if isinstance(name, str) and (name if policy else name.partition("#")[0]) not in ids:
            yield Problem(rule.place, f"no rule has the id {name!r}; {suggest(name, ids)}")
        known = roots[0].at("credentials").entries()
        for node in (
            each for key in ("unavailable", "credentials", "emulated") for each in step.at(key).items()
        ):
            if isinstance(node.value, str) and node.value not in known:
                hint = suggest(node.value, known) if known else "define it under `credentials`"
                yield Problem(node.place, f"the policy has no credential {node.value!r}; {hint}")
        for key in step.entries().keys() & {"request", "response", "upstream", "redirects"}:
            for node in step.at(key).walk():
                if isinstance(node.value, str) and "<" in node.value:
                    try:
                        stand_ins.expand(node.value)
                    except ValueError as error:
                        yield Problem(node.place, str(error))
            if isinstance((file := step.at(key, "body", "file")).value, str):
                try:
                    if not (os.path.isfile(path := PATH.read(file)) and os.access(path, os.R_OK)):
                        raise file.invalid(f"cannot read the body {path}; name a file, relative to this one")
                except Invalid as invalid:
                    yield from invalid.problems
