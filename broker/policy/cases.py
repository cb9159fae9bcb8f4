"""A policy's tests, as they are written under `tests`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.codes import Code
from broker.policy import readers
from broker.policy.document import Node, Place
from broker.policy.files import PATH
from broker.policy.hosts import normalize_host
from broker.policy.model import GIB
from broker.policy.readers import Reader, either, list_of, map_of, section, string, text

MAX_REPEAT = 100_000
MAX_DAYS = 3650
MAX_BODY = 4 * GIB

type Body = str | bytes | Path | int  # text with stand-ins, bytes, a file, or so many bytes of filler
type Headers = tuple[tuple[str, str], ...]


class Request(Struct, frozen=True):
    url: str
    method: str = "GET"
    headers: Headers = ()
    body: Body = ""


class Response(Struct, frozen=True):
    status: int = 200
    headers: Headers = ()
    body: Body = ""
    after: float = 0


class Step(Struct, frozen=True):
    """What the sandbox and the upstream do."""

    request: Request
    response: Response | None = None
    resolves_to: tuple[str, ...] = ()
    redirects: tuple[str, ...] = ()
    repeat: int = 1
    wait: float = 0
    unavailable: tuple[str, ...] = ()


class Expectation(Struct, frozen=True):
    """Of a step's last request. None is not checked."""

    place: Place
    expect: str  # allow, deny or a code
    rule: str | None = None
    findings: tuple[str, ...] | None = None
    credentials: tuple[str, ...] | None = None
    emulated: str | None = None
    delay: float | None = None
    upstream: dict[str, Any] | None = None


class Case(Struct, frozen=True):
    name: str
    place: Place
    steps: tuple[tuple[Step, Expectation], ...]


def parse_status(value: str) -> int:
    if (status := readers.parse_count(value)) not in range(200, 1000):
        raise ValueError(f"{value} is not a final status; write one from 200 to 999")
    return status


def parse_address(value: str) -> str:
    return normalize_host(str(ip_address(value)))


def parse_repeat(value: str) -> int:
    if not 1 <= (times := readers.parse_count(value)) <= MAX_REPEAT:
        raise ValueError(f"a request cannot be sent {value} times; give a number from 1 to {MAX_REPEAT:,}")
    return times


def _time(value: str) -> float:
    if (seconds := readers.parse_seconds(value)) > MAX_DAYS * 86400:
        raise ValueError(f"this is too long to simulate; give at most {MAX_DAYS}d")
    return seconds


def _filler(value: str) -> int:
    if (size := readers.parse_size(value)) > MAX_BODY:
        raise ValueError(f"this body is too large to make up; give at most {MAX_BODY // GIB}GiB")
    return size


_CODES = {name: code.text for code in Code for name in (code.text, code.name)}


def _verdict(value: str) -> str:
    if value.lower() in ("allow", "deny"):
        return value.lower()
    if value.upper() not in _CODES:
        hint = readers.suggest(value, ["allow", "deny", *map(str.lower, _CODES)])
        if "choose" in hint or value.lower() in ("denied", "blocked"):
            hint = "write allow, deny or a code from `egress-broker codes`"
        raise ValueError(f"unknown verdict {value!r}; {hint}")
    return _CODES[value.upper()]


def _request_line(value: str) -> dict[str, str]:
    method, _, url = value.strip().partition(" ")
    return {"method": method.upper(), "url": url.strip()} if url and method.isalpha() else {"url": value}


_TEXT = Reader(
    lambda node: "" if node.value is None else string.read(node), {"anyOf": [string.schema, {"type": "null"}]}
)
_STORED = section({"file": PATH, "size": text(_filler)})


def _stored_body(node: Node) -> Any:
    if len(node.entries()) != 1 or node.entries().keys() - {"file", "size"}:
        raise node.invalid("a body is text, {file: PATH} or {size: SIZE}; put JSON in single quotes")
    return _STORED.read(node).popitem()[1]


_BODY = either(_TEXT, Reader(_stored_body, _STORED.schema)).about("Text, {file: PATH} or {size: SIZE}.")
_HEADER_LISTS = map_of(string, list_of(string))
_HEADERS = _HEADER_LISTS.then(
    lambda _, found: tuple((name, value) for name, values in found.items() for value in values or [""])
)
_TIME = text(_time, type="string", examples=["1s"])
_METHOD = text(str.upper)
_REQUEST = either(
    text(_request_line, examples=["GET https://api.example.com/"]),
    section({"method": _METHOD, "url": _TEXT, "headers": _HEADERS, "body": _BODY}, required=("url",)),
).then(lambda _, values: Request(**values))
_RESPONSE = section(
    {
        "status": text(parse_status),
        "headers": _HEADERS,
        "body": _BODY,
        "after": _TIME.about("How long the upstream takes to answer."),
    }
).then(lambda _, values: Response(**values))

_ACTIONS: dict[str, Reader[Any]] = {
    "request": _REQUEST.about("METHOD URL, or a mapping with method, url, headers and body."),
    "response": _RESPONSE.about("What the upstream answers. Default: an empty 200."),
    "resolves_to": list_of(text(parse_address, "write an IP address")).about(
        "What DNS answers for the last URL. Default: a public address."
    ),
    "redirects": list_of(string).about("The upstream redirects to each in turn, and the client follows."),
    "repeat": text(parse_repeat).about("How often to send the request. The last attempt is judged."),
    "wait": _TIME.about("Simulated time that passes first."),
    "unavailable": list_of(string).about("Credentials whose sources fail meanwhile."),
}
_CHECKS: dict[str, Reader[Any]] = {
    "expect": text(_verdict, anyOf=readers.any_case(["allow", "deny", *_CODES]), examples=["allow"]).about(
        "allow, deny or a code."
    ),
    "rule": string.about("The id of the rule that decides."),
    "findings": list_of(string).about("Exactly the detectors that find something."),
    "credentials": list_of(string).about("Exactly the credentials that the upstream is given."),
    "emulated": string.about("The credential whose placeholder the broker answers with, as a token."),
    "delay": _TIME.about("How long the request waits under `rate`."),
    "upstream": section({"method": _METHOD, "url": string, "headers": _HEADER_LISTS, "body": _TEXT}).about(
        "What the upstream receives. A header with no value must be absent."
    ),
}
_NAME = {"name": string.about("What this test shows.")}


def _step(node: Node, values: dict[str, Any]) -> tuple[Step, Expectation]:
    checks = {key: values.pop(key) for key in _CHECKS if key in values}
    return Step(**values), Expectation(node.at("expect").place, **checks)


_STEP = section(_ACTIONS | _CHECKS, required=("request", "expect")).then(_step)
_SINGLE = section(_NAME | _ACTIONS | _CHECKS, required=("request", "expect"))
_SEQUENCE = section(
    _NAME | {"steps": list_of(_STEP, empty="list some").about("Requests that share budgets and a clock.")},
    required=("steps",),
)


def _case(node: Node) -> Case:
    values = (_SEQUENCE if "steps" in node.entries() else _SINGLE).read(node)
    name = values.pop("name", "")
    steps = values.get("steps") or (_step(node, values),)
    request = steps[-1][0].request
    return Case(name or f"{request.method} {request.url}", node.place, steps)


CASES = list_of(Reader(_case, {"anyOf": [_SINGLE.schema, _SEQUENCE.schema]})).about(
    "Cases for `egress-broker test`."
)
