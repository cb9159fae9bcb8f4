"""What the caller is told of a finished command. A tool supplies no platform code, and no error text."""

import math
import re
from typing import Annotated, Any

import msgspec

from broker.calls.execution import MAX_LOG, MAX_RESULT, Outcome
from broker.calls.messages import MAX_DEPTH, Answer, Details, is_too_deep
from broker.codes import Code, Denial

_LONGEST_WAIT = 86400
_PROVIDER_CODE = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_PLATFORM = re.compile("|".join(["TOOL.VENDOR", *(code.text for code in Code if "_" in code.text)]), re.I)
_OUT_OF_REACH = (401, 403, 404)


class _Error(msgspec.Struct, rename="camel"):
    message: str = ""
    status: Annotated[int, msgspec.Meta(ge=100, le=599)] | None = None
    code: str | None = None
    retry_after: Annotated[float, msgspec.Meta(ge=0)] | None = None


class _Result(msgspec.Struct):
    success: bool
    output: Any = msgspec.field(default_factory=dict)
    error: _Error | str | None = None


class Failed(Exception):
    """`denial.reason` is for the audit log alone."""

    def __init__(self, denial: Denial, outcome: Outcome, output: Any = None) -> None:
        self.denial = denial
        self.answer = Answer.refusal(denial, dispatched=outcome.started, repeatable=outcome.repeatable)
        self.answer.output = output or {}


def _expect_finished(outcome: Outcome) -> None:
    if len(outcome.stderr) > MAX_LOG:
        raise Failed(Denial(Code.PROTOCOL_INVALID, f"its log is larger than {MAX_LOG} bytes"), outcome)
    if len(outcome.stdout) > MAX_RESULT:
        raise Failed(Denial(Code.RESULT_TOO_LARGE, f"its result is larger than {MAX_RESULT} bytes"), outcome)
    if outcome.failure:
        raise Failed(outcome.failure, outcome)


def _failed(outcome: Outcome, error: _Error, output: Any = None) -> Failed:
    """If the broker denied its last request, that is the cause, and the broker's own record says so."""
    if outcome.last_denial:
        return Failed(outcome.last_denial, outcome, output)
    failed = Failed(Denial(Code.EXECUTION_FAILED, error.message or "the tool failed"), outcome, output)
    details = failed.answer.metadata
    details.status = error.status
    if error.retry_after is not None:
        details.retry_after = math.ceil(min(error.retry_after, _LONGEST_WAIT))
    if error.code and _PROVIDER_CODE.fullmatch(error.code) and not _PLATFORM.search(error.code):
        details.provider_code = error.code
    return failed


def _exited(outcome: Outcome) -> _Error:
    return _Error(f"it exited with status {outcome.status}")


def of_tool(outcome: Outcome) -> Answer:
    _expect_finished(outcome)
    try:
        result = msgspec.json.decode(outcome.stdout, type=_Result)
        if is_too_deep(result.output):
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        if outcome.status:
            raise _failed(outcome, _exited(outcome)) from None
        invalid = Denial(Code.PROTOCOL_INVALID, f"its result is not as described: {error}")
        raise Failed(invalid, outcome) from None
    if not result.success:
        said = result.error if isinstance(result.error, _Error) else _Error(result.error or "")
        raise _failed(outcome, said)
    if outcome.status:
        raise _failed(outcome, _exited(outcome))
    return Answer(True, result.output, Details(False, dispatched=True))


def of_check(outcome: Outcome) -> None:
    """Raises, unless the account can reach the resource. The tool itself has not been started."""
    try:
        output = of_tool(outcome).output
    except Failed as failed:
        if failed.answer.metadata.status not in _OUT_OF_REACH:
            failed.denial.reason = f"its check failed: {failed.denial.reason}"
            failed.answer.metadata.dispatched = False
            raise
        output = None
    if not (isinstance(output, dict) and output.get("allowed") is True):
        raise Denial(Code.FORBIDDEN, "the tool's check does not find the resource within the account's reach")


def of_cli(outcome: Outcome) -> Answer:
    if outcome.stopped and outcome.failure in (None, outcome.stopped):
        if outcome.pending:
            return Answer(False, {}, Details(False, dispatched=True), pending=outcome.pending)
        raise Failed(outcome.stopped, outcome)
    _expect_finished(outcome)
    output = {"exitCode": outcome.status, "stdout": outcome.stdout.decode(errors="replace")}
    if outcome.status:
        raise _failed(outcome, _exited(outcome), output)
    return Answer(True, output, Details(False, dispatched=True))
