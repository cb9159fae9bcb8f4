"""Reads secrets from the environment, files and commands. No error here quotes a value."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from broker.codes import Code, Denial
from broker.credentials import aws, values
from broker.credentials.values import MAX_TEXT, Missing, Value
from broker.policy.model import Aws, Credential, GitHubApp, OAuth2, ParentProxy, Source
from broker.scan.bound import Named
from broker.scan.spellings import MIN_SECRET

COMMAND_TIMEOUT = 30


class Secrets(NamedTuple):
    credentials: Mapping[str, Value]
    parent: tuple[bytes, ...] = ()  # the parent proxy's `user:password`, then its password
    others: Sequence[Named] = ()  # values that are only searched for

    def __repr__(self) -> str:
        return "Secrets()"

    def searched(self) -> Iterator[Named]:
        yield from self.others
        yield from (("parent_proxy", secret) for secret in self.parent if len(secret) >= MIN_SECRET)
        yield from ((name, secret) for name, value in self.credentials.items() for secret in value.searched)


def read_secrets(credentials: Iterable[Credential], parent: ParentProxy | None) -> Secrets:
    found = {each.name: value for each in credentials if (value := read_credential(each))}
    if not parent or parent.user is None:
        return Secrets(found)
    given = parent.password or ""
    password = _read_password(given) if isinstance(given, Source) else given.encode()
    return Secrets(found, (parent.user.encode() + b":" + password, password))


def read_credential(credential: Credential) -> Value | None:
    """None if the credential is optional and has no value."""
    return value_of(credential, attempt(credential.source))


def attempt(source: Source) -> bytes | ValueError:
    """What it gives or raises."""
    try:
        return read_raw(source)
    except ValueError as error:
        return error


def failure(credential: Credential, why: str) -> Denial:
    return Denial(Code.CONTEXT_INVALID, f"credential {credential.name!r}: {why}")


def value_of(credential: Credential, raw: bytes | ValueError) -> Value | None:
    """Of what its source gave or raised."""
    try:
        if isinstance(raw, ValueError):
            raise raw
        value = _parse(credential, values.as_text(_origin(credential.source), raw))
        if any(secret.decode() in credential.alias for secret in value.searched):
            raise ValueError("its alias holds the secret itself")
    except ValueError as error:
        if credential.optional and isinstance(error, Missing):
            return None
        raise failure(credential, str(error)) from None
    return value


def _parse(credential: Credential, text: str) -> Value:
    origin = _origin(credential.source)
    match credential.provider:
        case OAuth2():
            return values.client_secret(origin, text)
        case GitHubApp():
            return values.private_key(origin, text)
        case Aws() as settings:
            return aws.keys(origin, text, settings, credential.source)
    return values.token(origin, text)


def _read_password(source: Source) -> bytes:
    try:
        return values.one_line(_origin(source), values.as_text(_origin(source), read_raw(source)), 1)
    except ValueError as error:
        raise Denial(Code.CONTEXT_INVALID, f"the parent proxy's password: {error}") from None


def _origin(source: Source) -> str:
    if source.env or source.file:
        return f"${source.env}" if source.env else str(source.file)
    return "the command's output" if source.command else "its value in `secrets`"


def read_raw(source: Source) -> bytes:
    if source.env:
        return os.environb.get(source.env.encode(), b"")
    return _read_file(source) if source.file else _run(source)


def can_be_reread(source: Source) -> bool:
    """A pipe gives its secret once."""
    return not source.file or os.path.isfile(source.file) or not os.path.exists(source.file)


def _read_file(source: Source) -> bytes:
    assert source.file
    try:
        with source.file.open("rb") as stream:
            return stream.read(MAX_TEXT + 1)
    except OSError as error:
        kind = Missing if isinstance(error, FileNotFoundError) else ValueError
        raise kind(f"cannot read {source.file}: {error.strerror}") from None


def _run(source: Source) -> bytes:
    assert source.command
    program = source.command[0]
    try:
        # Its stderr is dropped: tools print secrets there when they fail.
        process = subprocess.Popen(
            source.command,
            cwd=source.directory,
            env={**os.environ, **source.variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise ValueError(f"cannot run {program}: {error.strerror}") from None
    with process:
        try:
            output, _ = process.communicate(timeout=COMMAND_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise ValueError(f"{program} did not finish in {COMMAND_TIMEOUT} seconds") from None
        finally:
            if process.returncode is None:  # also when the broker is interrupted
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise ValueError(f"{program} exited with status {process.returncode}; run it by hand to see why")
    return output
