"""A grant, and the policy that it makes together with the operator's base policy.

Whoever issues a grant is not trusted with the host: nothing in one can name a file, a variable, a command
or a private address.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from broker.codes import Code, Denial
from broker.credentials.environment import placeholder_variables, proxy_variables
from broker.credentials.sources import value_of
from broker.credentials.values import Value
from broker.policy import document, schema
from broker.policy.addresses import as_address
from broker.policy.document import Invalid, Problem
from broker.policy.files import PRESET_PREFIX, File, Library
from broker.policy.hosts import Target
from broker.policy.judge import Judge
from broker.policy.load import PolicyError, build, load
from broker.policy.model import Credential, Limits, NetworkSettings, Policy, Rate, Rule, Terms
from broker.policy.paths import both, literal_reading

ACCOUNT = "account"  # the one secret of a grant for an extension
_NAME = Path("grant")  # for its policy, in messages
_BASE_KEYS = ("version", "include", "network", "deny", "credentials", "limits", "tests")
_OF_THE_HOST = ("spool_bytes", "message_bytes", "connections")  # a grant cannot raise these above the base's
_QUICK_CHARACTERS, _QUICK_VALUES = 2048, 400


class Budgets(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """Each applies where it is lower than the policy's own."""

    requests: Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None = None
    deadline_seconds: (
        Annotated[float, msgspec.Meta(gt=0, description="From the grant's installation.")] | None
    ) = None


class Grant(msgspec.Struct, rename="camel"):
    policy: str
    secrets: dict[str, str]
    budgets: Budgets
    execution_id: str
    expires_at: float
    artifact: str = ""  # the SHA-256 of the one extension that it is for; it then has no policy

    def __repr__(self) -> str:
        return f"Grant({self.execution_id!r})"


@dataclass(frozen=True)
class Base:
    """What the operator sets for every sandbox."""

    deny: tuple[Rule, ...] = ()
    credentials: Mapping[str, Credential] = field(default_factory=dict)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    ceilings: Mapping[str, Any] = field(default_factory=lambda: _ceilings(Limits(), ()))


def _ceilings(limits: Limits, given: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(limits, name) for name in (*_OF_THE_HOST, *given)}


def not_for_a_base(files: Iterable[File]) -> list[Problem]:
    text = (
        "a base policy holds only network, deny, credentials and limits; put the rest in each grant's policy"
    )
    return [
        Problem(key.place, text)
        for part in files
        for name, (key, value) in part.root.entries().items()
        if name not in _BASE_KEYS and value.value
    ]


def load_base(file: Path) -> Base:
    policy, _, files = load(Library(), file)
    if problems := not_for_a_base(files):
        raise PolicyError(Code.EGRESS_POLICY_UNAVAILABLE, problems)
    return Base(
        policy.deny,
        policy.credentials,
        policy.network,
        _ceilings(policy.limits, files[0].root.at("limits").entries()),
    )


def is_quick_to_check(grant: Grant) -> bool:
    """A pattern of a few characters can take gigabytes to compile, and aliases multiply a short text."""
    with contextlib.suppress(Invalid):
        if len(grant.policy) <= _QUICK_CHARACTERS:
            root = document.parse(grant.policy, _NAME, [])
            keys = {*root.entries()}.union(
                *(found.entries() for _, found in root.at("credentials").entries().values())
            )
            return root.size <= _QUICK_VALUES and keys.isdisjoint(("dlp", "responses", "github_app", "aws"))
    return False


def bind(grant: Grant, base: Base) -> tuple[Policy, dict[str, Value]]:
    """The sandbox's policy, and the secrets that came with the grant. Raises GRANT_INVALID."""
    try:
        own = _parse(grant.policy)
        credentials, secrets = _credentials(own, grant.secrets, base)
        budgets = {"requests": grant.budgets.requests, "deadline": grant.budgets.deadline_seconds}
        limits = _capped(_capped(asdict(own.limits), base.ceilings), budgets)
        policy = replace(
            own,
            allow=tuple(replace(rule, settings=_capped(rule.settings, base.ceilings)) for rule in own.allow),
            deny=base.deny + own.deny,
            credentials=credentials,
            limits=Limits(**limits),
            network=base.network,
            opens_named_addresses=False,
        )
        if taken := placeholder_variables(own).keys() & proxy_variables("http://proxy", "/ca.pem").keys():
            raise ValueError(
                f"a credential's `env` cannot be {min(taken)}, which points the guest at the broker"
            )
        _check_addresses(policy)
    except (Denial, Invalid, ValueError) as error:
        raise Denial(Code.GRANT_INVALID, str(error)) from None
    return policy, secrets


def _capped(values: Mapping[str, Any], ceilings: Mapping[str, Any]) -> dict[str, Any]:
    """None is no limit."""

    def lower(value: Any, ceiling: Any) -> Any:
        if value is None or ceiling is None:
            return ceiling if value is None else value
        if isinstance(ceiling, Rate):
            return value if value.most_in(ceiling.seconds) <= ceiling.requests else ceiling
        return min(value, ceiling)

    return {name: lower(value, ceilings.get(name)) for name, value in values.items()}


def _parse(text: str) -> Policy:
    library, problems = Library(), list[Problem]()
    library.texts[_NAME] = text.removeprefix("\ufeff").replace("\r\n", "\n")
    for node in library.parse(_NAME, problems).at("include").items():
        if not (isinstance(node.value, str) and node.value.startswith(PRESET_PREFIX)):
            raise node.invalid("a grant's policy cannot read the host's files; include only presets")
    return build(library.policy_files(_NAME, problems), problems, schema.GRANTED_FILE).policy


def _credentials(
    own: Policy, given: Mapping[str, str], base: Base
) -> tuple[dict[str, Credential], dict[str, Value]]:
    if not given.keys() <= own.credentials.keys():
        # No name is quoted, in case it is a value in the wrong place.
        raise ValueError("`secrets` has a name that the policy's `credentials` lacks")
    credentials, secrets = dict(base.credentials), {}
    for name, credential in own.credentials.items():
        operators = base.credentials.get(name)
        if operators and name not in given:
            credentials[name] = _narrowed(operators, credential)
        else:
            credentials[name] = credential
            if secret := value_of(credential, given.get(name, "").encode()):
                secrets[name] = secret
                _check_not_excluded(credential, base)
        if (
            operators
            and operators.exclusive
            and (name in given or not _guards_alike(operators, credentials[name]))
        ):
            raise ValueError(
                f"credential {name!r} is exclusive in the base policy, so its secret, hosts and auth stay"
            )
    return credentials, secrets


def _guards_alike(one: Credential, other: Credential) -> bool:
    """Other accounts are looked for on a credential's hosts, and in the places that its `auth` names."""
    return (one.hosts, one.auth) == (other.hosts, other.auth)


def _check_not_excluded(brought: Credential, base: Base) -> None:
    """A secret that comes with a grant is no more the operator's account than one that the sandbox brings."""
    for operators in (each for each in base.credentials.values() if each.exclusive):
        for one, other in product(brought.hosts, operators.hosts):
            if one.covers(other.host) or other.covers(one.host):
                raise ValueError(f"the base policy's credential {operators.name!r} is exclusive on {other}")


def _narrowed(operators: Credential, asked: Credential) -> Credential:
    """What a grant leaves out stays as the operator has it."""
    auth = operators.auth if asked.auth is Credential.DEFAULT_AUTH else asked.auth
    methods, outer = asked.methods or operators.methods, operators.paths
    wider = {
        "hosts": not all(any(each.includes(host) for each in operators.hosts) for host in asked.hosts),
        "auth": not auth <= operators.auth,
        "methods": methods and operators.methods and not methods <= operators.methods,
        "paths": outer and not all(outer.fullmatch(literal_reading(each)) for each in asked.patterns),
        "kind": asked.provider not in (None, operators.provider),
        "user": asked.user not in (None, operators.user),
        "lifetime": asked.lifetime,
    }
    if faults := ", ".join(key for key in wider if wider[key]):
        raise ValueError(
            f"credential {asked.name!r} is the base policy's, so it can only be narrowed; check its {faults}"
        )
    return replace(
        operators,
        hosts=asked.hosts,
        auth=auth,
        methods=methods,
        # Both must match, since the check above takes a * for plain text.
        paths=both(outer, asked.paths) if outer and asked.paths else outer or asked.paths,
        patterns=asked.patterns or operators.patterns,
        requests=min(
            (each.requests for each in (asked, operators) if each.requests is not None), default=None
        ),
        exclusive=asked.exclusive or operators.exclusive,
        **{
            key: getattr(asked, key) or getattr(operators, key)
            for key in ("env", "alias", "stamp", "emulate")
        },
    )


def _check_addresses(policy: Policy) -> None:
    """The judge would refuse these requests anyway. Saying so now spares the issuer a search."""
    fix = "only the base policy's network.allow_private can open one"
    for rule in policy.allow:
        if rule.settings.get("allow_private"):
            raise ValueError(f"{rule} asks for a private address; {fix}")
        host = rule.host.host
        if host == "localhost" or as_address(host):
            terms = Terms((), policy.limits, frozenset(), frozenset(), names_host=False)
            judge = Judge(replace(policy, allow=(), deny=()))
            try:
                judge.addresses(
                    "GET", Target("https", host, 1, "/"), terms, [host.replace("localhost", "127.0.0.1")]
                )
            except Denial:
                raise ValueError(f"{rule} names an address that is not public; {fix}") from None
