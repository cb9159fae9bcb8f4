"""`egress-broker check` and `egress-broker schema`"""

from pathlib import Path

import click

from broker.cli.common import PATH, CannotAnswer
from broker.cli.output import Diagnostics, begin_offline, collect, format_option, print_json, scanner
from broker.observe.text import counted


@click.command()
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="FILE_OR_FOLDER...")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--base", is_flag=True, help="They are for the --base-policy of host or call.")
@format_option
def check(paths: tuple[Path, ...], strict: bool, base: bool, style: str) -> None:
    """Find every error in policies and test files, and warn of likely mistakes."""
    from broker.authoring.warnings import empty_includes, literal_secrets, policy_warnings

    begin_offline()
    found = collect(paths)
    if not found.suites and not found.problems:
        raise CannotAnswer("found no policy there")
    if base:
        from broker.host.grants import not_for_a_base

        found.problems += dict.fromkeys(
            not_for_a_base(file for suite in found.suites for file in suite.loaded.files)
        )
    warnings = [warning for suite in found.suites for warning in policy_warnings(suite.loaded, base=base)]
    warnings += [
        each for file in found.files for each in literal_secrets(file, found.library.texts[file], scanner())
    ]
    warnings += [each for suite in found.suites for each in empty_includes(suite.loaded, found.library)]
    warnings = sorted(dict.fromkeys(warnings), key=lambda warning: warning.place)

    diagnostics = Diagnostics(found.library, found.problems + warnings)
    groups = {"error": found.problems, "warning": warnings}
    if style == "json":
        problems = [diagnostics.as_data(kind, problem) for kind, group in groups.items() for problem in group]
        print_json({"valid": not found.problems, "problems": problems})
    else:
        for kind, group in groups.items():
            diagnostics.show(kind, group, style)
        counts = " and ".join(counted(len(group), kind) for kind, group in groups.items() if group)
        click.echo(f"Checked {counted(len(found.files), 'file')}: {counts or 'no problems'}.")
    if found.problems or (strict and warnings):
        raise SystemExit(1)


@click.command()
def schema() -> None:
    """Print the JSON Schema of policy and test files, for editors."""
    from broker.policy.schema import json_schema

    print_json(json_schema())
