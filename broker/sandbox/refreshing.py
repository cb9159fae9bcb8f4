"""Sources are read again while the command runs, so it must have no hand in what they give."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from broker.policy.model import Policy, Source
from broker.sandbox.own_code import can_be_changed, trusted_path
from broker.sandbox.view import CannotIsolate

_ABSOLUTE = re.compile(r"""(?:(?<![\w/.])|(?<=^-\w))/(?!/)[^\s:;,&|<>()'"]*""")


def _words(source: Source) -> list[str]:
    """Whatever in its command may be a path, even inside a line for a shell."""
    program, *arguments = source.command or [""]
    words = [program] * ("/" in program)
    for argument in arguments:
        with contextlib.suppress(ValueError):
            words += shlex.split(argument)
        words.append(argument)
    return list(dict.fromkeys([*words, *(word.partition("=")[2] for word in words if "=" in word)]))


def named_files(source: Source) -> Iterator[Path]:
    return filter(os.path.isfile, (source.directory / word for word in _words(source)))


def _leads_into(text: str, writable: Sequence[Path]) -> bool:
    """Whether any absolute path in it does."""
    return any(can_be_changed(Path(path), writable) for path in _ABSOLUTE.findall(text))


def _detached(name: str, source: Source, writable: Sequence[Path]) -> Source:
    """Programs load code and settings from where they start, from beside their scripts, and by variables."""
    for word in _words(source):
        whole = os.path.expanduser(os.path.expandvars(word))
        exists = bool(whole) and os.path.lexists(source.directory / whole)
        if _leads_into(whole, writable) or (exists and can_be_changed(source.directory / whole, writable)):
            raise CannotIsolate(
                f"credential {name!r} is refreshed with {word!r}, which leads into a folder that the "
                "command can write to; keep it elsewhere"
            )
    emptied = {name: "" for name, value in os.environ.items() if _leads_into(value, writable)}
    directory = Path("/") if can_be_changed(source.directory, writable) else source.directory
    return replace(source, directory=directory, variables=emptied | dict(source.variables))


def out_of_reach(policy: Policy, writable: Sequence[Path]) -> Policy:
    """No source's program is looked for where a command can have left one."""
    path, credentials, network = {"PATH": trusted_path(writable)}, {}, policy.network
    for name, credential in policy.credentials.items():
        source = replace(credential.source, variables=path)
        again = source.command and credential.rotates
        credentials[name] = replace(credential, source=_detached(name, source, writable) if again else source)
    if (parent := network.parent_proxy) and isinstance(parent.password, Source):
        network = replace(
            network, parent_proxy=replace(parent, password=replace(parent.password, variables=path))
        )
    return replace(policy, credentials=credentials, network=network)
