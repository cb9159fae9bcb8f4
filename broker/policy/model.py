"""What a policy says, as frozen values. Field names are the YAML keys."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, cast

from msgspec import Struct

from broker.policy.addresses import Network
from broker.policy.document import Place
from broker.policy.hosts import DEFAULT_PORTS, Target, join_authority
from broker.scan.patterns import Pattern

PLACEHOLDER_PREFIX = "scrydon_secret_"
MIB, GIB = 2**20, 2**30


class HostPattern(Struct, frozen=True):
    """`host` is a name, an address, `*.name` or `*`. A scheme or port of None matches any."""

    scheme: str | None
    host: str
    port: int | None

    def __str__(self) -> str:
        port = None if self.port == DEFAULT_PORTS.get(self.scheme or "") else self.port
        return (f"{self.scheme}://" if self.scheme else "") + join_authority(self.host, port)

    def covers(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host

    def includes(self, other: "HostPattern") -> bool:
        return (
            self.covers(other.host)
            and self.scheme in (None, other.scheme)
            and self.port in (None, other.port)
        )

    def matches(self, target: Target) -> bool:
        return (
            self.covers(target.host)
            and self.scheme in (None, target.scheme)
            and self.port in (None, target.port)
        )


class Rule(Struct, frozen=True, eq=False):
    id: str
    place: Place
    host: HostPattern
    network: Network | None = None  # a deny rule that names an address or a range
    methods: frozenset[str] | None = None
    paths: re.Pattern[str] | None = None
    patterns: tuple[str, ...] = ()  # the paths as written
    has_own_id: bool = False
    settings: Mapping[str, object] = {}  # by their names in `Terms` or `Limits`

    def __str__(self) -> str:
        return f"rule {self.id!r} ({self.place.where})"

    @property
    def budget(self) -> tuple[str, int] | None:
        return cast("tuple[str, int] | None", self.settings.get("budget"))

    @property
    def setting_names(self) -> list[str]:
        return list(map(key_of_setting, self.settings))


class Rate(Struct, frozen=True):
    requests: int
    seconds: float

    def most_in(self, seconds: float) -> int:
        """The requests that it lets start in so long."""
        return self.requests * (1 if self.seconds >= seconds else math.ceil(round(seconds / self.seconds, 9)))


class Limits(Struct, frozen=True):
    requests: int | None = None
    rate: Rate | None = None
    request_bytes: int = 64 * MIB
    response_bytes: int | None = None
    message_bytes: int = 16 * MIB
    scan_bytes: int = 512 * MIB
    spool_bytes: int = 4 * GIB
    request_timeout: float = 600
    connect_timeout: float = 30
    idle_timeout: float = 60
    deadline: float | None = None
    connections: int = 2048


class Terms(Struct, frozen=True):
    """The terms on which a request is allowed: global settings overlaid with its rules' own."""

    rules: tuple[Rule, ...]  # all that match, in order; empty under report-only, and for a token endpoint
    limits: Limits
    dlp_detect: frozenset[str]
    responses_detect: frozenset[str]
    names_host: bool  # some matching rule spells the host out, with no wildcard
    budget: tuple[str, int] | None = None  # the id of the rule that sets it, and its size
    pace: tuple[str, Rate] | None = None  # the same for its rate
    dlp_action: str = "block"
    responses_action: str = "block"
    allow_private: bool = False
    body_placeholders: str = "check"
    any_port: bool = True  # a credential that is bound to the bare host may go to this port

    def settings_from(self, rule: Rule) -> list[str]:
        """The keys that this one of `rules` is the first to set."""
        earlier = self.rules[: self.rules.index(rule)]
        own = (name for name in rule.settings if not any(name in other.settings for other in earlier))
        return list(map(key_of_setting, own))


def key_of_setting(name: str) -> str:
    """As it is written in a rule."""
    name = {"budget": "requests", "pace": "rate"}.get(name, name)
    if name in Limits.__struct_fields__:
        return f"limits.{name}"
    return name.replace("_", ".") if name.startswith(("dlp_", "responses_")) else name


class Source(Struct, frozen=True):
    """Where a secret is read from. Exactly one of `env`, `file` and `command` is set."""

    directory: Path
    env: str | None = None
    file: Path | None = None
    command: tuple[str, ...] | None = None
    written: str = ""  # the same for two copies of a policy in different folders
    variables: Mapping[str, str] = {}  # for its command, over the broker's own


class OAuth2(Struct, frozen=True):
    token_url: str
    client_id: str
    client_auth: str = "basic"
    scope: tuple[str, ...] = ()
    parameters: Mapping[str, str] = {}


class GitHubApp(Struct, frozen=True):
    app_id: str
    installation_id: int
    api_url: str = "https://api.github.com"
    repositories: tuple[str, ...] = ()
    permissions: Mapping[str, str] = {}

    @property
    def token_url(self) -> str:
        return f"{self.api_url.rstrip('/')}/app/installations/{self.installation_id}/access_tokens"


class Aws(Struct, frozen=True):
    key_id: str = ""
    services: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()


class Endpoint(Struct, frozen=True):
    """A token endpoint that the broker stands in for."""

    url: str
    host: HostPattern
    path: re.Pattern[str]


class Credential(Struct, frozen=True):
    DEFAULT_AUTH: ClassVar[frozenset[str]] = frozenset({"bearer", "basic"})

    name: str
    source: Source
    hosts: tuple[HostPattern, ...]
    auth: frozenset[str] = DEFAULT_AUTH
    env: tuple[str, ...] = ()
    optional: bool = False
    provider: OAuth2 | GitHubApp | Aws | None = None  # what the secret is, if it does not travel as it is
    refresh: float | None = None
    lifetime: float | None = None
    methods: frozenset[str] | None = None
    paths: re.Pattern[str] | None = None
    patterns: tuple[str, ...] = ()  # the paths as written
    requests: int | None = None
    alias: str = ""
    stamp: str = ""  # `NAME: VALUE`, with the placeholder
    user: str | None = None
    exclusive: bool = False
    emulate: tuple[Endpoint, ...] = ()

    @property
    def placeholder(self) -> str:
        return PLACEHOLDER_PREFIX + self.name

    @property
    def shown_as(self) -> str:
        """To the sandbox."""
        return self.alias or self.placeholder

    @property
    def budget(self) -> tuple[str, int] | None:
        """Like a rule's. No rule has such an id."""
        return None if self.requests is None else (f"credential {self.name}", self.requests)

    @property
    def is_minted(self) -> bool:
        return isinstance(self.provider, OAuth2 | GitHubApp)

    @property
    def rotates(self) -> bool:
        """Whether its source may give another value with no reload."""
        expires = isinstance(self.provider, Aws)
        return bool(self.source.file or (self.source.command and (self.refresh or expires)))


class Redirects(Struct, frozen=True):
    cross_host: str = "allowed"
    max_hops: int = 10


class HeaderRules(Struct, frozen=True):
    forbid: tuple[str, ...] = ()
    permit: tuple[str, ...] = ()


class ParentProxy(Struct, frozen=True):
    host: str
    port: int
    user: str | None = None
    password: str | Source | None = None
    resolves: bool = False

    def __repr__(self) -> str:
        return f"ParentProxy({self.host!r}, {self.port})"


class NetworkSettings(Struct, frozen=True):
    allow_private: tuple[Network, ...] = ()
    hosts: Mapping[str, tuple[str, ...]] = {}
    ca_file: str | None = None  # the certificates themselves, as PEM
    parent_proxy: ParentProxy | None = None


class Policy(Struct, frozen=True, eq=False):
    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...]
    credentials: Mapping[str, Credential]
    redirects: Redirects
    headers: HeaderRules
    dlp_detect: frozenset[str]
    dlp_ignore: frozenset[str]
    responses_detect: frozenset[str]
    patterns: Mapping[str, Pattern]
    limits: Limits
    network: NetworkSettings
    opens_named_addresses: bool = True  # a rule that names a private address allows it
