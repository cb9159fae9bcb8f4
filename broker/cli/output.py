"""How the offline commands print. Text from files and logs is masked, and escaped for where it goes."""

import json
import os
import signal
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import CannotAnswer
from broker.observe.text import counted, printable

if TYPE_CHECKING:
    from pathlib import Path

    from broker.authoring.suites import Collection
    from broker.chain.custom import CustomAddon
    from broker.policy.document import Place, Problem
    from broker.policy.files import Library
    from broker.policy.load import Loaded
    from broker.scan.scanner import Scanner

_WIDTH = 160
_MAX_PROBLEMS = 200

format_option = click.option(
    "--format", "style", type=click.Choice(["text", "json", "github"]), default="text", show_default=True
)


@cache
def scanner() -> "Scanner":
    from broker.scan.scanner import Scanner

    return Scanner((), {})


def masked(text: str) -> str:
    from broker.authoring.warnings import URL_PASSWORD

    return URL_PASSWORD.sub(lambda match: match[0].replace(match[1], "[password]"), scanner().mask(text))


def safe(text: object) -> str:
    return printable(masked(str(text)))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def annotate(level: str, title: str, message: str, place: "Place | None" = None) -> None:
    """A GitHub Actions workflow command."""

    def escaped(text: str, marks: str) -> str:
        return printable(text.translate({ord(mark): f"%{ord(mark):02X}" for mark in marks}))

    properties: dict[str, object] = {"file": os.path.relpath(place.file)} if place else {}
    properties |= {"line": place.line, "col": place.column} if place and place.line else {}
    listed = ",".join(
        f"{key}={escaped(str(value), '%:,')}"
        for key, value in (properties | {"title": masked(title)}).items()
    )
    click.echo(f"::{level} {listed}::{escaped(masked(message), '%\r\n')}")


class Diagnostics:
    def __init__(self, library: "Library", problems: "Sequence[Problem]") -> None:
        self._library = library
        hidden = sorted((problem.place for problem in problems if problem.secret), reverse=True)
        self._hidden_from = {(file, line): column for file, line, column in hidden}
        self._lines: dict[Path, list[str]] = {}

    def _source(self, problem: "Problem") -> str:
        file, line, _ = problem.place
        if file not in self._lines:
            self._lines[file] = self._library.texts.get(file, "").split("\n")
        source = "".join(self._lines[file][line - 1 : line]) if line else ""
        column = self._hidden_from.get((file, line))
        return masked(source[: column - 1] + "[hidden]" if column else source)

    def as_data(self, severity: str, problem: "Problem") -> dict[str, Any]:
        (file, line, column), (message, _, fix) = problem.place, masked(problem.text).partition("; ")
        place = {"file": str(file), "line": line, "column": column}
        return {
            "severity": severity,
            **place,
            "message": message,
            "fix": fix,
            "source": self._source(problem),
        }

    def show(self, severity: str, problems: "Sequence[Problem]", style: str, *, err: bool = False) -> None:
        for problem in problems[:_MAX_PROBLEMS]:
            if style == "github":
                annotate(severity, "egress-broker", problem.text, problem.place)
            else:
                click.echo(self._as_text(severity, problem), err=err)
        if len(problems) > _MAX_PROBLEMS:
            click.echo(f"and {len(problems) - _MAX_PROBLEMS:,} more; --format json lists them all\n", err=err)

    def _as_text(self, severity: str, problem: "Problem") -> str:
        data = self.as_data(severity, problem)
        label = click.style(f"{severity}:", "red" if severity == "error" else "yellow", bold=True)
        lines = [f"{printable(str(problem.place))}: {label} {printable(data['message'])}"]
        if data["source"].strip():
            start = max(0, data["column"] - _WIDTH // 2) if len(data["source"]) > _WIDTH else 0
            before = printable(data["source"][start : data["column"] - 1])
            lines.append(f"{data['line']:>5} | {printable(data['source'][start : start + _WIDTH])}")
            lines.append(f"      | {' ' * len(before)}{click.style('^', bold=True)}")
        return "\n".join([*lines, f"      {click.style('fix:', bold=True)} {printable(data['fix'])}\n"])


def refuse(library: "Library", problems: "Sequence[Problem]", style: str) -> CannotAnswer:
    """Shows the errors that keep a command from answering."""
    diagnostics = Diagnostics(library, problems)
    if style == "json":
        print_json({"problems": [diagnostics.as_data("error", problem) for problem in problems]})
    else:
        diagnostics.show("error", problems, style, err=True)
    return CannotAnswer(f"found {counted(len(problems), 'error')} in the input")


def load_or_refuse(path: "Path", style: str) -> "Loaded":
    from broker.authoring.suites import Unreadable, named_policy
    from broker.policy.files import Library
    from broker.policy.load import PolicyError, load

    library = Library()
    try:
        return load(library, named_policy(path))
    except Unreadable as error:
        raise CannotAnswer(safe(error)) from None
    except PolicyError as error:
        raise refuse(library, error.problems, style) from None


def collect(paths: "Sequence[Path]") -> "Collection":
    from broker.authoring.suites import Collection, Unreadable

    try:
        return Collection(paths)
    except Unreadable as error:
        raise CannotAnswer(safe(error)) from None


def begin_offline(addon_files: "Sequence[Path]" = ()) -> "list[CustomAddon]":
    from broker.chain.custom import load_addons

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the chain would turn KeyboardInterrupt into a denial
    custom = load_addons(*addon_files)
    for addon in custom:
        addon.notify("running")
    return custom
