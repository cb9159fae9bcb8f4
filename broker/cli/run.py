"""`egress-broker run`"""

import contextlib
import json
import math
import os
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import PATH, addon_option, policy_option, report_only_option
from broker.codes import Code, Denial
from broker.observe.text import log_to_stderr

if TYPE_CHECKING:
    from broker.sandbox.mounts import Mount
    from broker.sandbox.process import Launcher
    from broker.sandbox.run import Result

_TIMED_OUT = 124  # as timeout(1) has it
_CANNOT_ANSWER = 2


def _variable(text: str) -> str:
    if not re.match(r"[A-Za-z_]\w*(?:=|\Z)", text):
        raise click.BadParameter("expected NAME or NAME=VALUE, one to each option", param_hint="--pass-env")
    return text


def _mount(text: str) -> "Mount":
    from broker.sandbox.mounts import Mount
    from broker.sandbox.view import HOME

    match = re.fullmatch(r"([^:]+)(?::(~?/[^:]*))?(?::(?i:(rw)|ro))?", text)
    if not match:
        raise ValueError(f"{text!r} is not PATH[:PLACE][:rw]; a PLACE starts with / or ~/")
    if not os.path.exists(source := os.path.expanduser(match[1])):
        raise ValueError(f"{source} does not exist")
    place = Path(os.path.normpath(re.sub("^~", str(HOME), match[2]))) if match[2] else None
    return Mount(Path(source), place, bool(match[3]))


class _Interrupted(BaseException):
    """By a signal, before the command has started."""


def _interrupt(number: int, _frame: object) -> None:
    raise _Interrupted(number)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND [ARG]...")
@policy_option
@click.option("--pass-env", type=_variable, multiple=True, metavar="NAME[=VALUE]",
              help="Give the command this variable. May be repeated.")  # fmt: skip
@click.option("--mount", multiple=True, metavar="PATH[:PLACE][:rw]",
              help="Share a file or folder, read-only unless :rw. May be repeated.")  # fmt: skip
@click.option("--deadline", metavar="TIME", help="Stop the command after this long, as in 10m.")
@click.option("--grace", type=click.FloatRange(0, 86400), default=5, show_default=True, metavar="SECONDS",
              help="From asking the command to stop until it is killed.")  # fmt: skip
@click.option("--fail-on-denial", is_flag=True, help="Exit with 1 if a request was denied.")
@report_only_option
@click.option("--json", "as_json", is_flag=True, help="Print one result envelope, with the command's output.")
@click.option("--result-limit", default="1MiB", show_default=True, metavar="SIZE", help="For --json.")
@click.option("--audit", type=PATH, metavar="FILE", help="Append an audit record for each request.")
@click.option("--execution-id", default="", metavar="ID", help="For audit records.  [default: random]")
@addon_option
@click.option("-q", "--quiet", is_flag=True, help="Leave out the table at the end.")
@click.option("--no-isolation", is_flag=True, help="Only set variables, which hostile code can ignore.")
def run(as_json: bool, fail_on_denial: bool, quiet: bool, **options: Any) -> None:
    """Run a command whose only way out is the broker, and exit with its status.

    It gets placeholders for secrets, an empty home, and a writable working directory.
    """
    from broker.sandbox.process import Launcher

    if options["no_isolation"] and options["mount"]:
        raise click.UsageError("--mount has no meaning with --no-isolation")
    if not options["command"][0] or math.isnan(options["grace"]) or str(options["audit"]) == "-":
        raise click.UsageError("the command must have a name, --grace a number, and --audit a file")
    log_to_stderr()
    with contextlib.closing(Launcher(capture=as_json)) as launcher:
        result = _run(launcher, options)
    launcher.terminal.take_back(reset=bool(result.failure) or (result.status or 0) < 0)

    from broker.cli import run_report

    refusal = run_report.first_refusal(result) if fail_on_denial else None
    if as_json:
        run_report.print_envelope(result, refusal)
    run_report.print_summary(result, table=not quiet)
    status = _exit_status(result) or int(bool(refusal))
    if result.by_keyboard and status == 128 + signal.SIGINT:
        # A calling script stops only for the signal itself.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    raise SystemExit(status)


def _run(launcher: "Launcher", options: dict[str, Any]) -> "Result":
    from broker.cli import run_report
    from broker.observe.masking import masked_reason
    from broker.policy import readers
    from broker.sandbox import run as running
    from broker.sandbox.plan import Job

    def parsed(option: str, parse: Any, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=option) from None

    limit = parsed("--result-limit", readers.parse_size, options["result_limit"])
    mounts = [parsed("--mount", _mount, text) for text in options["mount"]]
    settings = running.Settings(
        options["policy"],
        Job(options["command"], options["pass_env"], mounts),
        isolated=not options["no_isolation"],
        audit=options["audit"],
        other_outputs=run_report.step_summary_files(),
        addons=options["addon"],
        report_only=options["report_only"],
        execution_id=options["execution_id"],
        deadline=parsed("--deadline", readers.parse_duration, options["deadline"]),
        grace=options["grace"],
        result_limit=limit,
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        result = running.run(settings, launcher, run_report.Announcer())
    except Denial as denial:
        denial.reason = masked_reason(denial)
        return running.Result(failure=denial)
    except _Interrupted as interrupt:
        cancelled = Denial(Code.CANCELLED, "the run was interrupted before the command started")
        return running.Result(failure=cancelled, cancelled_by=interrupt.args[0])
    captured = launcher.process.stdout and not result.failure
    if captured and len(json.dumps(run_report.output_of(result))) > limit:
        reason = "the command's output, as JSON, is over --result-limit"
        result.failure = Denial(Code.RESULT_TOO_LARGE, reason)
    return result


def _exit_status(result: "Result") -> int:
    if not result.failure:
        return result.exit_code
    if result.failure.code is Code.CANCELLED:
        return (
            result.exit_code if result.status not in (None, 0, -signal.SIGKILL) else 128 + result.cancelled_by
        )
    return _TIMED_OUT if result.failure.code is Code.TIMEOUT else _CANNOT_ANSWER
