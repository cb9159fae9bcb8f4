"""Targets for the files that people write, and for the audit log."""

import contextlib
import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path

from broker.calls.catalog import load_catalog
from broker.calls.manifest import parse_manifest
from broker.observe.records import LogError, LogReader, Record
from broker.policy.document import Invalid
from broker.policy.files import presets
from broker.policy.load import PolicyError, load_policy
from broker.policy.model import Policy
from broker.scan.findings import ScanError
from broker.scan.patterns import Pattern, author_pattern
from tests.fuzz.inputs import chance, only_files

_ROOT = Path(__file__).parents[2]
_MAIN = Path("/fuzz/main.yaml")
_BESIDE = {file: file.read_bytes() for file in presets().values()}
_BESIDE[_MAIN.with_name("more.yaml")] = b"allow: [more.test]\n"
_VALUE = re.compile(rb"(?<=: )[^\s,{}\[\]]+|(?<=\[)[^\s,{}\[\]]+")
# Changing bytes mostly breaks the YAML. These reach the readers behind it.
_ODD_VALUES = rb"""~ [] {} [[]] [~] {a:} "" "\0" "\ud800" "\U00110000" "\n" 0 -1 1e999 99999999999999999999d
    0.000000001ms "*" "*:0" "[::1]" "::/0" "/**" "http://" "https://a.test/%" "(" "(?P<secret>)" "a{99999999999}"
    "\u0661s" "\u00b2/s" "\u0130" "{secret}" true preset:github main.yaml "~/" "'" """.split()


def _samples(language: str) -> list[bytes]:
    pages = [page.read_text() for page in sorted(_ROOT.glob("docs/*.md"))]
    return [text.encode() for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page, re.S)]


def _variants(data: bytes) -> Iterator[bytes]:
    yield data
    if values := list(_VALUE.finditer(data)):
        rng = chance(data)
        value = rng.choice(values)
        yield data[: value.start()] + rng.choice(_ODD_VALUES) + data[value.end() :]


def policy_from(text: bytes) -> Policy:
    with only_files({**_BESIDE, _MAIN: text}):
        return load_policy(_MAIN)


def _check_explained(error: PolicyError | Invalid) -> None:
    assert error.problems
    for problem in error.problems:
        assert problem.text and problem.place.line >= 0 and problem.place.column >= 0
        str(problem).encode()  # it can be printed


def policy(data: bytes) -> None:
    """It is refused with printable problems, or its rules have distinct ids."""
    for text in _variants(data):
        try:
            loaded = policy_from(text)
        except PolicyError as error:
            _check_explained(error)
        else:
            ids = [rule.id for rule in (*loaded.allow, *loaded.deny)]
            assert len(set(ids)) == len(ids)


def policy_seeds() -> list[bytes]:
    samples = [text if b"version:" in text else b"version: 1\n" + text for text in _samples("yaml")]
    return [
        *samples,
        b"version: 1\ninclude: [more.yaml]\nallow:\n- &a {host: a.test, paths: [/a/**]}\n- {<<: *a, id: b}\n",
        b"version: 1\nallow: [a.test, a.test, {host: b.test, id: 'a.test#3'}]\ndeny: [10.0.0.0/8, '[::1]']\n",
        b"version: 1\ndlp: {patterns: {a: '(?i)(?P<secret>a[b-d]{2,5}|\\d+)(?=x)\\1(?#c)\\N{DASH}'}}\n",
    ]


def patterns(data: bytes) -> None:
    """A policy's pattern is refused with a ValueError, or its gate loses none of its matches."""
    source, _, text = data.partition(b"\n")
    try:
        pattern = author_pattern("own", source.decode(errors="replace"))
    except ValueError:
        return
    with contextlib.suppress(ScanError):
        assert list(pattern.find(text)) == list(
            Pattern("own", source.decode(errors="replace"), None).find(text)
        )


def pattern_seeds() -> list[bytes]:
    return [
        b"(?i)pin=(?P<secret>[a-f\\d]{2,5}|x+?)\\b\nPIN=12ab x",
        b"(?m)^(a|b)\\s*(?=c)(?<!d).\\1$\na ca",
        b"(?V1)(?s:\\x41[^\\W_]++(?#c))(?>b)(?:c){e<=1}\\Z\nAa",
    ]


def manifest(data: bytes) -> None:
    """It is refused with printable problems, or each of its tools has a command."""
    for text in _variants(data):
        try:
            parsed = parse_manifest(text.decode(errors="replace"))
        except Invalid as error:
            _check_explained(error)
        else:
            assert all(
                tool.command for kind in (parsed.tools, parsed.hooks, parsed.clis) for tool in kind.values()
            )


def manifest_seeds() -> list[bytes]:
    cli = b"{command: a b, identity: any, endpointEnv: URL, emulate: [https://a.test/token]}"
    credential = b"{auth: [basic], alias: 'ghp_{36}', user: me, stamp: true, optional: no}"
    return [*_samples("yaml manifest"), b"version: 1\ncredential: %b\nclis: {a: %b}\n" % (credential, cli)]


def tools(data: bytes) -> None:
    """It is refused with printable problems, or each extension is pinned and reads at a known level."""
    for text in _variants(data):
        try:
            with only_files({_MAIN: text}):
                catalog = load_catalog(_MAIN)
        except PolicyError as error:
            _check_explained(error)
        else:
            for extension in catalog.extensions.values():
                assert len(bytes.fromhex(extension.sha256)) == 32
                assert extension.reads in (None, *catalog.clearance.levels)


def tools_seeds() -> list[bytes]:
    extension = b"{archive: a.zip, sha256: %b, timeout: 5m, endpoints: [https://a.test/v1], reads: low}"
    more = b"version: 1\nclearance: {levels: [low]}\nextensions: {a: %b}\n" % (extension % (b"a" * 64))
    return [*_samples("yaml tools"), more]


_RECORD = {"requestId": "last", "decision": "allow", "method": "GET", "host": "a.test", "path": "/"}


def _records(file: Path, content: bytes) -> list[Record]:
    with only_files({file: content}):
        return list(LogReader([file]))


def log(data: bytes) -> None:
    """Whatever precedes a record, it is read, and every record can be described."""
    *earlier, last = _records(Path("/fuzz/audit.jsonl"), data + b"\n" + json.dumps(_RECORD).encode())
    assert last == Record.of(_RECORD)
    for record in earlier:
        f"{record.destination} {record.path} {record.may_have_had_effect}".encode()
    with contextlib.suppress(LogError):
        assert _records(Path("/fuzz/audit.jsonl"), data) == earlier


def log_seeds() -> list[bytes]:
    full = _RECORD | {"scheme": "http", "host": "::1", "port": 80, "durationMs": 1.5, "credentials": ["é"]}
    line = json.dumps(full).encode()
    return [line, b"\xef\xbb\xbf" + line + b"\r\n\nnoise {\npod | " + line, gzip.compress(line, mtime=0)]
