"""`egress-broker audit`"""

import json
from pathlib import Path

import click

from broker.cli.common import CannotAnswer, logs_argument
from broker.cli.output import print_json
from broker.cli.tables import summary_lines
from broker.observe.text import counted, printable

_format_option = click.option(
    "--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True
)


class _SummaryUnlessNamed(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named or not args else ["summary", *args])


@click.group(cls=_SummaryUnlessNamed)
def audit() -> None:
    """Summarise or verify audit logs. `audit LOG...` is short for `audit summary LOG...`."""


@audit.command()
@logs_argument
@click.option("--head", default="", metavar="HASH", help="A record that must be there, as from a receipt.")
@click.option("--partial", is_flag=True, help="Accept a log whose earlier files are gone.")
@click.option("--shared", is_flag=True, help="Accept a log that several brokers wrote at once.")
@_format_option
def verify(logs: tuple[Path, ...], head: str, partial: bool, shared: bool, style: str) -> None:
    """Find edited, removed and reordered records. Give rotated files oldest first."""
    from broker.observe.records import LogError, LogReader
    from broker.observe.seals import Verification

    reader, found = LogReader(logs), Verification(partial, shared, head.strip().lower())
    reader.on_skipped = lambda: found.add_unreadable(reader.line, reader.place)
    try:
        for _ in reader:
            found.add(reader.line, reader.place)
    except LogError as error:
        raise CannotAnswer(printable(str(error))) from None
    if not found.records + found.unsealed:
        raise CannotAnswer("there is no record to verify")
    found.finish()
    if style == "json":
        problems = [{"place": place, "problem": text} for place, text in found.problems]
        counts = {
            "records": found.records,
            "unsealed": found.unsealed,
            "chains": found.chains,
            "skipped_lines": reader.skipped,
        }
        print_json({"intact": not problems, **counts, "head": found.head, "problems": problems})
    elif found.problems:
        click.echo("\n".join(printable(f"{place}: {text}") for place, text in found.problems))
    else:
        skipped = f" {reader.skipped_note()}" if reader.skipped else ""
        click.echo(
            f"{counted(found.records, 'record')} intact, in {counted(found.chains, 'chain')}.{skipped}"
        )
        if found.unsealed:
            click.echo(f"{counted(found.unsealed, 'record')} before those cannot be checked.")
        click.echo(f"The last hash is {found.head}.")
    if found.problems:
        raise SystemExit(1)


@audit.command("summary")
@logs_argument
@click.option(
    "--id", "wanted", metavar="ID", help="Show the record with this request id, or one that starts so."
)
@click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, metavar="N", help="Rows per table."
)
@_format_option
def summarise(logs: tuple[Path, ...], wanted: str | None, top: int, style: str) -> None:
    """Summarise audit logs, or look up one request."""
    from msgspec.structs import asdict

    from broker.observe.records import LogError, LogReader
    from broker.observe.summary import Summary

    reader, summary, prefix = LogReader(logs), Summary(), (wanted or "").strip().lower()
    if wanted is not None and not prefix:
        raise CannotAnswer("--id is empty")
    try:
        if prefix:
            _look_up(
                [reader.line for record in reader if record.request_id.lower().startswith(prefix)], style
            )
            return
        for record in reader:
            summary.add(record)
    except LogError as error:
        raise CannotAnswer(printable(str(error))) from None
    if style == "json":
        print_json(
            {
                "requests": summary.requests,
                "denied": summary.denied,
                "would_deny": summary.would_deny,
                "first": summary.first or None,
                "last": summary.last or None,
                "credentials": summary.credentials,
                "destinations": list(map(asdict, summary.destinations()[:top])),
                "denials": list(map(asdict, summary.refusals()[:top])),
                "skipped_lines": reader.skipped,
            }
        )
        return
    click.echo("\n".join(summary_lines(summary, top, with_ids=True)))
    if summary.requests:
        click.echo("\n" + printable(f"From {summary.first} to {summary.last}."))
    if reader.skipped:
        click.echo(reader.skipped_note())


def _look_up(lines: list[bytes], style: str) -> None:
    if not lines:
        click.echo("No record has that request id.", err=True)
        raise SystemExit(1)
    for number, record in enumerate(map(json.loads, lines)):
        if style == "json":
            click.echo(json.dumps(record))
            continue
        shown = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
        click.echo(
            "\n" * bool(number) + "\n".join(printable(f"{key:<15} {text}") for key, text in shown.items())
        )
