"""Where a tool runs: in the namespaces that `run` uses, or under the operator's launcher."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from broker.calls.catalog import Launcher
from broker.codes import Code, Denial
from broker.credentials.environment import JAVA_TRUST_STORE
from broker.credentials.sources import read_raw
from broker.host.messages import CreatedSandbox
from broker.policy.model import Source
from broker.proxy.ca_files import PUBLIC_FILE
from broker.sandbox import environment
from broker.sandbox.guard import Private
from broker.sandbox.mounts import Mount
from broker.sandbox.plan import Job, isolated_plan

EXTENSION, SOCKET, STARTED = "extension", "proxy.sock", "started"  # in a call's folder


class _Evidence(msgspec.Struct):
    nonce: str
    evidence: Any


def attest(verifier: Source) -> str:
    """Returns the evidence's hash. The nonce is new, so no earlier evidence will do."""
    nonce = secrets.token_hex(32)
    try:
        shown = msgspec.json.decode(
            read_raw(replace(verifier, variables={"EGRESS_CALL_NONCE": nonce})), type=_Evidence
        )
        if shown.nonce != nonce or not shown.evidence:
            raise ValueError("its evidence is empty, or is for another nonce")
    except (ValueError, msgspec.MsgspecError) as error:
        raise Denial(Code.ATTESTATION_REQUIRED, f"the launcher's `attest` failed: {error}") from None
    return hashlib.sha256(msgspec.json.encode(shown.evidence)).hexdigest()


def _ca_files(sandbox: CreatedSandbox) -> dict[str, bytes]:
    return {PUBLIC_FILE: sandbox.ca_pem.encode(), JAVA_TRUST_STORE: sandbox.ca_p12}


def managed_plan(
    folder: Path,
    command: Sequence[str],
    variables: Mapping[str, str],
    sandbox: CreatedSandbox,
    private: Private,
) -> dict[str, Any]:
    given = [f"{name}={value}" for name, value in variables.items()]
    job = Job(command, given, [Mount(folder / EXTENSION)], folder / EXTENSION)
    return isolated_plan(job, private, _ca_files(sandbox))[0]


def microvm_plan(
    folder: Path,
    command: Sequence[str],
    variables: Mapping[str, str],
    sandbox: CreatedSandbox,
    launcher: Launcher,
) -> dict[str, Any]:
    """The launcher is the operator's own program, so it runs in the open, but with none of the secrets."""
    job = json.dumps({"command": command, "environment": variables}).encode()
    for name, content in {"job.json": job, **_ca_files(sandbox)}.items():
        (folder / name).write_bytes(content)
    own = (
        environment.inherited()
        | environment.passed(["HOME", "USER", "TMPDIR"])
        | {"EGRESS_CALL_DIR": str(folder)}
    )
    start = ["sh", "-ec", 'cd "$0"; exec "$@"', os.path.abspath(launcher.command.directory)]
    return {"command": [*start, *(launcher.command.command or ())], "environment": own, "isolated": False}
