"""`egress-broker test`"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import PATH, CannotAnswer, addon_option
from broker.cli.output import (
    annotate,
    begin_offline,
    collect,
    format_option,
    masked,
    print_json,
    refuse,
    safe,
)
from broker.observe.text import counted

if TYPE_CHECKING:
    from broker.authoring.testing import Report, Result


def _expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


def _percentage(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) <= 100:
        raise ValueError("give a percentage from 0 to 100")
    return value


@click.command()
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="FILE_OR_FOLDER...")
@click.option("--run", "wanted", type=_expression, metavar="REGEX", help="Only the tests whose name matches.")
@click.option("--coverage", is_flag=True, help="List the rules that no test exercises.")
@click.option("--threshold", type=_percentage, metavar="PERCENT", help="Fail if rule coverage is lower.")
@click.option("--junit", type=PATH, metavar="FILE", help="Also write a JUnit XML report.")
@click.option("-v", "--verbose", is_flag=True, help="List the tests that pass too.")
@addon_option
@format_option
def test(
    paths: tuple[Path, ...],
    wanted: re.Pattern[str] | None,
    coverage: bool,
    threshold: float | None,
    junit: Path | None,
    verbose: bool,
    addon: tuple[Path, ...],
    style: str,
) -> None:
    """Run the tests in policies and test files. No network or secret is needed."""
    from broker.authoring.testing import run_suite

    custom = begin_offline(addon)
    found = collect(paths)
    if found.problems:
        raise refuse(found.library, found.problems, style)
    chosen = [
        [case for case in suite.cases if not wanted or wanted.search(case.name)] for suite in found.suites
    ]
    if not any(chosen):
        some = any(suite.cases for suite in found.suites)
        raise CannotAnswer(
            "no test's name matches --run" if some else "found no tests; add some under `tests`"
        )
    reports = [run_suite(suite, cases, custom) for suite, cases in zip(found.suites, chosen, strict=True)]

    results = [result for report in reports for result in report.results]
    failed = sum(bool(result.failures) for result in results)
    covered = _coverage(reports) if coverage or threshold is not None else None
    short = bool(covered and threshold is not None and covered["percent"] < threshold)
    if junit:
        _write_junit(junit, reports)
    if style == "json":
        tests = [row for report in reports for row in _as_data(report)]
        print_json({"passed": len(results) - failed, "failed": failed, "tests": tests, "coverage": covered})
    else:
        _print_results(reports, verbose, style)
        if covered:
            _print_coverage(reports, covered, threshold if short else None, style)
        outcome = (
            f"{failed:,} of {counted(len(results), 'test')} failed"
            if failed
            else f"{counted(len(results), 'test')} passed"
        )
        click.secho(f"{outcome}.", fg="red" if failed else "green", bold=True)
    if failed or short:
        raise SystemExit(1)


def _coverage(reports: "list[Report]") -> dict[str, Any]:
    total = sum(len(report.rules) for report in reports)
    untested = [
        {"rule": rule.id, "file": str(rule.place.file), "line": rule.place.line}
        for report in reports
        for rule in report.untested
    ]
    covered = total - len(untested)
    return {
        "percent": 100 * covered / total if total else 100,
        "covered": covered,
        "rules": total,
        "untested": untested,
    }


def _as_data(report: "Report") -> list[dict[str, Any]]:
    return [
        {
            "name": masked(result.case.name),
            "policy": str(report.policy),
            "file": str(result.place.file),
            "line": result.place.line,
            "passed": not result.failures,
            "verdict": result.verdict,
            "failures": list(map(masked, result.failures)),
        }
        for result in report.results
    ]


def _print_results(reports: "list[Report]", verbose: bool, style: str) -> None:
    for result in (result for report in reports for result in report.results):
        if result.failures and style == "github":
            annotate("error", result.case.name, "\n".join(result.failures), result.place)
        elif result.failures:
            lines = [
                f"{click.style('FAIL', 'red', bold=True)} {safe(result.case.name)} ({safe(result.place)})"
            ]
            click.echo("\n     ".join([*lines, *map(safe, result.failures)]) + "\n")
        elif verbose:
            click.echo(f"{click.style('ok', 'green')}   {safe(result.case.name)}")


def _print_coverage(
    reports: "list[Report]", covered: dict[str, Any], missed: float | None, style: str
) -> None:
    for rule in (rule for report in reports for rule in report.untested):
        if style == "github":
            annotate("warning", "Rule coverage", f"no test exercises rule {rule.id!r}", rule.place)
        else:
            click.echo(f"{safe(rule.place)}: no test exercises rule {safe(repr(rule.id))}")
    # Rounded down, so that 100% means every rule.
    percent = int(covered["percent"] * 10) / 10
    line = f"Rule coverage: {percent:g}% ({covered['covered']:,} of {covered['rules']:,})"
    line += "." if missed is None else f", below the threshold of {missed:g}%."
    if style == "github" and missed is not None:
        annotate("error", "Rule coverage", line)
    else:
        click.secho(line, fg=None if missed is None else "red")


def _write_junit(file: Path, reports: "list[Report]") -> None:
    from xml.etree.ElementTree import Element, ElementTree, SubElement

    def totals(results: "Sequence[Result]") -> dict[str, str]:
        failures = sum(bool(each.failures) for each in results)
        seconds = sum(each.seconds for each in results)
        return {
            "tests": str(len(results)),
            "failures": str(failures),
            "errors": "0",
            "time": f"{seconds:.3f}",
        }

    root = Element("testsuites", totals([result for report in reports for result in report.results]))
    for report in filter(lambda report: report.results, reports):
        policy = safe(report.policy)
        suite = SubElement(root, "testsuite", totals(report.results), name=policy)
        for result in report.results:
            place = {"file": safe(result.place.file), "line": str(result.place.line)}
            name, seconds = safe(result.case.name), f"{result.seconds:.4f}"
            case = SubElement(suite, "testcase", place, name=name, classname=policy, time=seconds)
            if failures := list(map(safe, result.failures)):
                SubElement(case, "failure", message=failures[0]).text = "\n".join(failures)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise CannotAnswer(f"cannot write {safe(file)}: {error.strerror}") from None
