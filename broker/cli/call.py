"""`egress-broker call` and `pin`"""

import codecs
import contextlib
import json
import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from broker.cli.common import PATH, ledger_option
from broker.observe.text import log_to_stderr, printable

if TYPE_CHECKING:
    from broker.calls.messages import Batch, Call, Pending


def _text(given: str) -> bytes:
    if not given.startswith("@"):
        return os.fsencode(given).removeprefix(codecs.BOM_UTF8)
    try:
        with click.open_file(given[1:], "rb") as file:
            return bytes(file.read()).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ValueError(f"cannot read {given[1:]}: {error.strerror}") from None


def _request(name: str | None, arguments: tuple[str, ...], options: dict[str, Any]) -> "Call | Batch":
    import msgspec

    from broker.calls.messages import Batch, Call

    given_input, batch = options["input"] is not None, options["batch"] is not None
    if bool(name) == batch or (arguments and (options["kind"] != "cli" or given_input)):
        raise click.UsageError("give EXTENSION/NAME or --batch; arguments go with --cli, in place of --input")
    if batch and (given_input or any(options[key] for key in ("kind", "call_id", "allow", "user", "turn"))):
        raise click.UsageError("each call in a batch has its own id, input and run, so give those there")
    if name and "/" not in name:
        raise click.UsageError(f"give EXTENSION/NAME, and not just {name!r}")
    try:
        if batch:
            return msgspec.json.decode(options["batch"], type=Batch)
        given = {"args": list(arguments)} if options["kind"] == "cli" else {}
        call = {
            options["kind"] or "tool": name,
            "id": options["call_id"],
            "input": msgspec.json.decode(options["input"]) if given_input else given,
            "run": {"tools": options["allow"] or [name], "user": options["user"], "turn": options["turn"]},
        }
        return msgspec.json.decode(msgspec.json.encode(call), type=Call)  # which refuses what is not UTF-8
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise click.UsageError(f"the call is not as described: {error}") from None


def _question(pending: "Pending") -> str:
    from broker.calls.messages import SHOWN_BYTES

    headers = [f"{name}: {value}" for name, value in pending.headers.items()]
    body = ["", *pending.body.splitlines()] if pending.body else []
    shown = "".join(f"  {printable(line)}\n" for line in [f"{pending.method} {pending.url}", *headers, *body])
    if pending.body_bytes > SHOWN_BYTES:
        shown += f"Only {SHOWN_BYTES:,} of the body's {pending.body_bytes:,} bytes are shown.\n"
    return f"The command wants to send this destructive request:\n{shown}Send it? [y/N] "


def _ask(pending: "Pending") -> bool | None:
    """None if there is no terminal. Standard input will not do, since an agent may be what writes it."""
    import termios

    terminal: IO[bytes]
    with contextlib.suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed earlier is no answer to this
        terminal.write(_question(pending).encode())
        return terminal.readline().strip().lower() in (b"y", b"yes")
    return None


@click.command()
@click.argument("name", required=False, metavar="EXTENSION/NAME")
@click.argument("arguments", nargs=-1, metavar="[-- ARG...]")
@click.option(
    "--tools", required=True, type=PATH, metavar="FILE", help="The extensions, and what each is given."
)
@click.option("--input", type=_text, metavar="JSON|@FILE", help="@- is standard input.  [default: {}]")
@click.option("--cli", "kind", flag_value="cli", help="NAME is a declared CLI, and ARG its arguments.")
@click.option("--hook", "kind", flag_value="hook", help="NAME is a hook.")
@click.option("--batch", type=_text, metavar="JSON|@FILE", help="Several calls, as for POST /v1/batches.")
@click.option("--id", "call_id", metavar="ID", help="The same id gives the same answer, and runs nothing.")
@click.option("--allow", multiple=True, metavar="PATTERN", help="The run's tools.  [default: the one named]")
@click.option("--user", metavar="USER", help="Whom the call is made for.")
@click.option("--turn", metavar="TURN", help="For clearance.")
@click.option("--base-policy", type=PATH, metavar="FILE", help="As for `host`.")
@ledger_option
@click.option("--audit", type=PATH, metavar="FILE", help="[default: calls.jsonl, beside the ledger]")
def call(name: str | None, arguments: tuple[str, ...], **options: Any) -> None:
    """Run one of an extension's tools in a sandbox, and print its result or its code as JSON."""
    import msgspec

    request, ledger = _request(name, arguments, options), options["ledger"]
    if ledger.is_dir():
        raise click.UsageError(f"--ledger takes a file, and {ledger} is a folder")

    from broker.calls.local import call_once

    log_to_stderr()
    audit = options["audit"] or ledger.with_name("calls.jsonl")
    answer = call_once(request, options["tools"], ledger, options["base_policy"], audit, _ask)
    members = msgspec.to_builtins(answer)
    click.echo(json.dumps(members, indent=2))
    answers = members.get("results", {"": members}).values()
    if any(each.get("error") and each["metadata"].get("dispatched") for each in answers):
        click.echo(f"The reason, and the tool's own log, are in {printable(str(audit))}", err=True)
    raise SystemExit(0 if all(each["success"] for each in answers) else 1)


@click.command()
@click.argument("archive", type=PATH)
def pin(archive: Path) -> None:
    """Check an extension, which is a zip file or a folder, and print its SHA-256."""
    from broker.calls.archive import Archive

    click.echo(Archive(archive, None).sha256)
