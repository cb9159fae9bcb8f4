"""The part of a diff that is about what a credential is, and what it may be used for on its hosts."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from broker.authoring.changes import Change, describe
from broker.authoring.globs import Glob, examples
from broker.authoring.requests import carrying
from broker.policy.cases import Request, Step
from broker.policy.model import Aws, Credential, Policy
from broker.policy.paths import literal_reading
from broker.policy.rules import METHODS


def source_of(credential: Credential | None) -> str:
    """Its source, and whatever is minted from that."""
    if not credential:
        return "none"
    provider = credential.provider
    if isinstance(provider, Aws):
        return f"{credential.source.written}, as AWS keys{provider.key_id and f' of {provider.key_id}'}"
    minted = f", to mint with {msgspec.json.encode(provider, order='sorted').decode()}" if provider else ""
    return credential.source.written + minted


def use_changes(tight: Policy, loose: Policy) -> Iterator[Change]:
    for name in sorted(tight.credentials.keys() | loose.credentials.keys()):
        before, after = tight.credentials.get(name), loose.credentials.get(name)
        if before:
            yield from _guards_lost(before, loose)
        for point in after.emulate if after else ():
            if not before or point not in before.emulate:
                example = Step(Request(point.url.replace("*", "1"), "POST"))
                yield Change(
                    "credential", f"the token endpoint {point.url}", "not emulated", "emulated", example
                )
        if before and after:
            for what, was, becomes, example in _widenings(before, after):
                yield Change("credential", f"{what} of credential {name!r}", was, becomes, example)


def _guards_lost(before: Credential, loose: Policy) -> Iterator[Change]:
    for host in before.hosts if before.exclusive else ():
        guards = [
            c for c in loose.credentials.values() if c.exclusive and any(h.includes(host) for h in c.hosts)
        ]
        named = {place for place in before.auth if ":" in place} - {place for c in guards for place in c.auth}
        for place in sorted(named) if guards else ["bearer"]:
            example = carrying("its-own", place, _request(replace(before, hosts=(host,))))
            subject = f"other accounts on {host}" + (f", in {place}" if guards else "")
            yield Change("credential", subject, "refused", "allowed", example)
    emulated = {point for credential in loose.credentials.values() for point in credential.emulate}
    for point in (point for point in before.emulate if point not in emulated):
        if any(rule.host.includes(point.host) for rule in loose.allow):
            example = Step(Request(point.url.replace("*", "1"), "POST"))
            yield Change(
                "credential", f"the token endpoint {point.url}", "emulated", "sent on", example, proven=False
            )


def _request(credential: Credential, method: str = "", path: str = "") -> Step:
    host = credential.hosts[0]
    origin = replace(host, scheme=host.scheme or "https", host=host.host.replace("*", "any"))
    path = path or next(iter(credential.patterns), "/").replace("**", "x").replace("*", "x")
    return Step(Request(f"{origin}{path}", method or min(credential.methods or ["GET"])))


def _using(credential: Credential, method: str = "", path: str = "") -> Step:
    return carrying(credential.placeholder, min(credential.auth), _request(credential, method, path))


def _listed(items: object) -> str:
    return ", ".join(sorted(items)) if isinstance(items, frozenset | tuple) and items else "all"


def _widenings(before: Credential, after: Credential) -> Iterator[tuple[str, str, str, Step]]:
    if before.methods and (added := (after.methods or METHODS) - before.methods):
        yield (
            "the methods",
            _listed(before.methods),
            _listed(after.methods),
            _using(after, min(added & {"DELETE", "POST", "PUT"} or added)),
        )
    if before.patterns and before.patterns != after.patterns:
        old, new = (
            {Glob(literal_reading(text), False) for text in each.patterns or ["/**"]}
            for each in (before, after)
        )
        found = examples(frozenset(old | new))
        paths = [path for matched, path in found.paths.items() if matched & new and not matched & old]
        if paths or not found.complete:
            example = _using(after, path=min(paths, default=""))
            yield "the paths", _listed(before.patterns), _listed(after.patterns), example
    if before.requests is not None and (after.requests is None or after.requests > before.requests):
        example = replace(_using(after), repeat=before.requests + 1)
        yield "the budget", str(before.requests), describe("requests", after.requests), example
    if after.stamp and after.stamp != before.stamp:
        yield "the stamp", before.stamp or "none", after.stamp, _request(after)
    if after.user is not None and after.user != before.user:
        yield "the user", before.user or "none", after.user, _using(after)
    if after.lifetime and (not before.lifetime or after.lifetime < before.lifetime):
        was, becomes = (describe("timeout", each.lifetime) for each in (before, after))
        yield "the search for replaced values", was, becomes, _using(after)
    if isinstance(before.provider, Aws) and isinstance(after.provider, Aws):
        for key in ("services", "regions"):
            few, more = getattr(before.provider, key), getattr(after.provider, key)
            if few and not (more and set(more) <= set(few)):
                yield f"the {key}", _listed(few), _listed(more), _using(after)
