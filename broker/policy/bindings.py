"""Which credentials concern a request. The cost of asking does not grow with their number."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from broker.policy import paths
from broker.policy.addresses import all_loopback
from broker.policy.hosts import Target
from broker.policy.model import Credential, Terms


def is_for(credential: Credential, target: Target, terms: Terms) -> bool:
    for host in credential.hosts:  # noqa: SIM110
        if host.matches(target) and (host.port or terms.any_port):
            return True
    return False


def out_of_scope(credential: Credential, method: str, target: Target) -> str:
    """Why its `methods` or `paths` do not cover this request. Empty if they do."""
    if credential.methods is not None and method not in credential.methods:
        return f"is only for {', '.join(sorted(credential.methods))}, not {method}"
    if credential.paths is not None:
        if paths.has_dot_segment(paths.all_readings(target.path)):
            return "has `paths`, and this path has a dot segment"
        if not credential.paths.fullmatch(paths.literal_reading(target.path)):
            return f"has `paths`, which do not cover {target.path}"
    return ""


class Bindings:
    def __init__(self, credentials: Mapping[str, Credential]) -> None:
        self.stamped = [each for each in credentials.values() if each.stamp]
        self.exclusive = [each for each in credentials.values() if each.exclusive]
        self.emulated = [each for each in credentials.values() if each.emulate]
        self._at = lru_cache(2048)(self._find)

    def _find(self, scheme: str, host: str, port: int) -> list[list[Credential]]:
        origin = Target(scheme, host, port, "")
        return [
            [each for each in self.stamped if _may_be_stamped(each, origin)],
            [each for each in self.exclusive if any(pattern.matches(origin) for pattern in each.hosts)],
            [each for each in self.emulated if any(point.host.matches(origin) for point in each.emulate)],
        ]

    def stamps_for(self, method: str, target: Target, terms: Terms) -> list[Credential]:
        return [
            credential
            for credential in self._at(*target[:3])[0]
            if is_for(credential, target, terms) and not out_of_scope(credential, method, target)
        ]

    def exclusive_at(self, target: Target) -> Sequence[Credential]:
        """Whatever their methods and paths: another account is no better there."""
        return self._at(*target[:3])[1]

    def emulated_at(self, method: str, target: Target) -> Credential | None:
        for credential in self._at(*target[:3])[2] if method in ("GET", "POST") else ():
            path = paths.literal_reading(target.path)
            if any(point.host.matches(target) and point.path.fullmatch(path) for point in credential.emulate):
                return credential
        return None


def _may_be_stamped(credential: Credential, origin: Target) -> bool:
    """A secret is refused plain http beyond loopback, so an unasked stamp there would only get a denial."""
    safe = origin.scheme == "https" or origin.host == "localhost" or all_loopback([origin.host])
    return any(host.matches(origin) and (safe or host.scheme == "http") for host in credential.hosts)
