"""Every target, by name."""

from tests.fuzz import credentials, documents, scanning, wire
from tests.fuzz.inputs import Target, chance
from tests.support.expressions import check_random_expressions

TARGETS = {
    "policy": Target(documents.policy, documents.policy_seeds),
    "patterns": Target(documents.patterns, documents.pattern_seeds),
    "manifest": Target(documents.manifest, documents.manifest_seeds),
    "tools": Target(documents.tools, documents.tools_seeds),
    "urls": Target(wire.urls, wire.url_seeds),
    "http1": Target(wire.http1, wire.http1_seeds),
    "codings": Target(wire.codings, wire.coding_seeds),
    "grpc": Target(wire.grpc, wire.grpc_seeds),
    "methods": Target(wire.methods, wire.method_seeds),
    "engine": Target(lambda data: check_random_expressions(chance(data)), lambda: [b"seed"]),
    "search": Target(scanning.search, scanning.search_seeds),
    "stream": Target(scanning.stream, scanning.stream_seeds),
    "redactor": Target(scanning.redactor, scanning.redactor_seeds),
    "placeholders": Target(credentials.placeholders, credentials.placeholder_seeds),
    "aws": Target(credentials.signing, credentials.signing_seeds),
    "foreign": Target(credentials.foreign, credentials.foreign_seeds),
    "git": Target(credentials.git, credentials.git_seeds),
    "log": Target(documents.log, documents.log_seeds),
}
