"""The part of a diff that is about settings which hold for every request alike."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from broker.authoring.changes import Change, describe
from broker.authoring.diff_credentials import source_of
from broker.authoring.globs import Glob, examples
from broker.authoring.requests import carrying, request_under
from broker.policy.cases import Step
from broker.policy.judge import FORBIDDEN_HEADERS, Judge
from broker.policy.model import ParentProxy, Policy, Source

PER_PROCESS = ("spool_bytes", "idle_timeout", "deadline", "connections")


def source_changes(
    tight: Policy, loose: Policy, step: Step | None, shown: Container[str]
) -> Iterator[Change]:
    """The broker reads or runs these even if no request uses them. `shown` are known to be new."""
    for name, credential in loose.credentials.items():
        earlier, subject = tight.credentials.get(name), f"the source of credential {name!r}"
        if (was := source_of(earlier)) != source_of(credential):
            if earlier or name not in shown or credential.is_minted:
                yield Change("credential", subject, was, source_of(credential), step)
        elif earlier and credential.optional and not earlier.optional:
            yield Change("credential", subject, "required", "optional", step)
    before, after = tight.network.parent_proxy, loose.network.parent_proxy
    if _parent(before) != _parent(after):
        yield Change("network", "network.parent_proxy", _parent(before), _parent(after), step)
    elif before and after and isinstance(after.password, str) and before.password != after.password:
        yield Change("network", "the password of network.parent_proxy", "one", "another", step)


def _parent(proxy: ParentProxy | None) -> str:
    if not proxy:
        return "none"
    user = f" as {proxy.user}" if proxy.user else ""
    password = f" with {proxy.password.written}" if isinstance(proxy.password, Source) else ""
    return f"{proxy.host}:{proxy.port}{user}{password}{', which resolves names' * proxy.resolves}"


def global_changes(tight: Policy, loose: Policy, step: Step) -> Iterator[Change]:
    """`step` is a request that they allow."""
    for name in PER_PROCESS:
        before, after = getattr(tight.limits, name), getattr(loose.limits, name)
        if before is not None and (after is None or after > before):
            example = replace(step, wait=before) if name == "deadline" else step
            yield Change("limit", f"limits.{name}", describe(name, before), describe(name, after), example)
    for mark in sorted(loose.dlp_ignore - tight.dlp_ignore):
        yield Change("detector", f"the finding with fingerprint {mark}", "counted", "ignored", step)
    yield from _redirects(tight, loose, step)
    yield from _headers(tight, loose, step)
    yield from _network(tight, loose, step)


def _redirects(tight: Policy, loose: Policy, step: Step) -> Iterator[Change]:
    if (tight.redirects.cross_host, loose.redirects.cross_host) == ("deny", "allowed"):
        others = (request_under(rule).request.url for rule in loose.allow)
        onward = [url for url in others if url.split("/")[2] != step.request.url.split("/")[2]]
        example = replace(step, redirects=tuple(onward[:1]))
        yield Change("redirect", "redirects.cross_host", "deny", "allowed", example)
    if (hops := tight.redirects.max_hops) < loose.redirects.max_hops:
        example = replace(step, redirects=tuple(f"?hop={n}" for n in range(1, min(hops, 100) + 2)))
        yield Change("redirect", "redirects.max_hops", str(hops), str(loose.redirects.max_hops), example)


def _headers(tight: Policy, loose: Policy, step: Step) -> Iterator[Change]:
    if tight.headers == loose.headers:
        return
    listed = [glob for each in (tight, loose) for glob in each.headers.forbid + each.headers.permit]
    # As paths of one segment. The empty name gets a pattern, so that it stands for no other.
    found = examples(
        frozenset(Glob(f"/-{g.replace('_', '-')}", False) for g in ("", *FORBIDDEN_HEADERS, *listed))
    )
    before, after = Judge(tight).forbids_header, Judge(loose).forbids_header
    for name in (path[2:] for path in found.paths.values()):
        if name and "/" not in name and before(name.encode()) and not after(name.encode()):
            example = carrying("1", f"header:{name}", step)
            yield Change("header", f"the header {name}", "forbidden", "permitted", example)
    if not found.complete:
        tangled = "patterns that overlap too much to compare"
        yield Change("header", "headers", "other patterns", tangled, step, proven=False)


def _network(tight: Policy, loose: Policy, step: Step) -> Iterator[Change]:
    for host in sorted(tight.network.hosts.keys() | loose.network.hosts.keys()):
        was, becomes = (", ".join(sorted(each.network.hosts.get(host, ["DNS"]))) for each in (tight, loose))
        if was != becomes and (rule := next((r for r in loose.allow if r.host.covers(host)), None)):
            yield Change("network", f"network.hosts for {host}", was, becomes, request_under(rule, host))
    before, after = (set((each.network.ca_file or "").split("-----BEGIN")) for each in (tight, loose))
    if after - before:
        yield Change("network", "certificates in network.ca_file", "not trusted", "trusted", step)
