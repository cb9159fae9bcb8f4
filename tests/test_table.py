"""One table of cases, run through real sockets on both hosts and both HTTP versions.

A refused request must leave the upstream untouched, and the next request must work.
"""

import base64
import contextlib
import gzip
import json
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote

import brotli
import pytest
import yaml

from broker.authoring.offline import Offline
from broker.codes import Code
from broker.policy.cases import Request, Response, Step
from broker.policy.load import load_policy
from broker.scan.members import zstd
from tests.support.brokers import HOSTS, Broker, policy_for
from tests.support.client import fetch
from tests.support.encodings import zipped
from tests.support.tokens import AWKWARD, KEY, TOKEN
from tests.support.upstream import CA, Reply, Upstream, _encode

BEARER = {"Authorization": "Bearer scrydon_secret_key"}
JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
GZIP = {"Content-Encoding": "gzip"}
ALL_BYTES = bytes(range(256))
key, token = KEY.encode(), TOKEN.encode()


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


def policy(port, plain_port):
    api, other = f"api.test:{port}", f"other.test:{port}"
    return policy_for(
        allow=[
            {"host": api, "paths": ["/budget"], "limits": {"requests": 0}},
            {"host": api, "paths": ["/chat"], "body_placeholders": "text"},
            {
                "host": api,
                "paths": ["/report"],
                "dlp": {"action": "report"},
                "responses": {"action": "report"},
            },
            {"host": api, "paths": ["/skip"], "dlp": {"skip": ["github_token"]}},
            {"host": api, "paths": ["/small"], "limits": {"request_bytes": 100, "response_bytes": 100}},
            {"id": "api", "host": api},
            other,
            f"*.cdn.test:{port}",
            f"private.test:{port}",
            f"http://api.test:{plain_port}",
            {"host": f"paths.test:{port}", "methods": ["get"], "paths": ["/v1/*/issues/**"]},
        ],
        deny=[{"host": "api.test", "methods": ["DELETE"]}, {"host": "api.test", "paths": ["/admin/**"]}],
        credentials={
            "key": {"from": {"env": "KEY"}, "hosts": ["api.test"]},
            "any": {
                "from": {"env": "AWKWARD"},
                "hosts": ["api.test"],
                "auth": ["basic", "header:X-Api-Key", "query:key", "path", "body"],
            },
            "poster": {"from": {"env": "KEY"}, "hosts": ["api.test"], "methods": ["POST"]},
            "absent": {"from": {"env": "NOT_SET"}, "hosts": ["api.test"], "optional": True},
        },
        headers={"forbid": ["x-debug-*"], "permit": ["x-forwarded-proto"]},
        dlp={"patterns": {"project_code": r"ORION-\d{6}"}},
        responses={"patterns": {"badge": r"BADGE-\d{6}"}},
        limits={"request_bytes": "1MiB", "scan_bytes": "4MiB"},
        network={
            "hosts": {
                **dict.fromkeys(
                    ["api.test", "other.test", "denied.test", "a.cdn.test", "cdn.test"], "127.0.0.1"
                ),
                "paths.test": "127.0.0.1",
                "private.test": ["127.0.0.1", "127.0.0.2"],
            }
        },
    )


@dataclass
class Case:
    name: str
    code: str | None
    method: str = "GET"
    path: str = "/"
    headers: object = field(default_factory=dict)
    body: object = None
    host: str = "api.test"
    reply: object = None  # a denial of the response, if `code` is set
    check: object = None  # of what the upstream saw, and the answer
    options: dict = field(default_factory=dict)
    http1_only: bool = False


def post(name, code, body, headers=(), path="/", **more):
    return Case(name, code, "POST", path, dict(headers), body, **more)


def returns(name, code, *arguments, path="/", **options):
    return Case(name, code, path=path, headers=BEARER, reply=Reply(*arguments, **options))


def redirect(name, code, location, status=302, method="GET"):
    def reply(seen):
        return Reply(b"", {"Location": location.format(port=seen.headers["host"].split(":")[1])}, status)

    return Case(name, code, method, reply=reply)


def gzip_named(name):
    """An empty gzip member whose file name is `name`."""
    member = gzip.compress(b"")
    return member[:3] + b"\x08" + member[4:10] + name + b"\0" + member[10:]


def framed(message, flags=1):
    return bytes([flags]) + len(message).to_bytes(4) + message


GRPC_WEB = {"Content-Type": "application/grpc-web+proto", "grpc-encoding": "gzip"}
CONNECT = {"Content-Type": "application/connect+proto"}
CLEAN_MESSAGES = framed(gzip.compress(b"hello")) + framed(b"grpc-status: 0\r\n", 0x80)
PLAIN = {"plain": True}
CASES = [
    # Destinations
    Case("allowed host", None),
    Case("wildcard", None, host="a.cdn.test"),
    Case("wildcard leaves out the bare name", "EGRESS_DENIED", host="cdn.test"),
    Case("unlisted host", "EGRESS_DENIED", host="denied.test"),
    Case("case and final dot", None, host="API.test.", check=lambda s, a: s.headers["host"].startswith("api.test:")),
    Case("listed path", None, host="paths.test", path="/v1/x/issues/3?page=2"),
    Case("HEAD comes with GET", None, "HEAD", host="paths.test", path="/v1/x/issues"),
    Case("unlisted path", "EGRESS_DENIED", host="paths.test", path="/v1/x/y/issues"),
    Case("unlisted method", "EGRESS_DENIED", "PUT", host="paths.test", path="/v1/x/issues"),
    Case("dot segment", "DESTINATION_DENIED", host="paths.test", path="/v1/x/issues/%2e%2e/secrets"),
    Case("deny by method", "DESTINATION_DENIED", "DELETE"),
    post("method in a query", "DESTINATION_DENIED", b"", path="/?a=1&_method=delete"),
    post("method in a form", "DESTINATION_DENIED", b"a=1&%5Fmethod=DELETE", FORM),
    post("method in compressed JSON", "DESTINATION_DENIED", gzip.compress(b'{"_method": "DELETE"}'), JSON | GZIP),
    post("method in a gzip file name", "DESTINATION_DENIED", gzip_named(b"&_method=delete&"), FORM | GZIP),
    post("method under a second type", "DESTINATION_DENIED", b"_method=delete", [*JSON.items(), *FORM.items()]),
    post("method in a tool's arguments", None, b'{"tool": {"input": {"_method": "DELETE"}}}', JSON),
    post("allowed method in a form", None, b"_method=put&a=1", FORM, check=lambda s, a: s.body == b"_method=put&a=1"),
    post("method that is only quoted", None, json.dumps({"a": 'x?_method=DELETE {"_method": "DELETE"}'}).encode(), JSON),
    post("method beyond a credential's", "CREDENTIAL_PLACEMENT_DENIED", b"_method=PUT", {"Authorization": "Bearer scrydon_secret_poster"}),
    Case("deny by another reading", "DESTINATION_DENIED", path="//%41dmin%2fusers"),
    Case("one private address of two", "DESTINATION_DENIED", host="private.test"),
    Case("Host fronts for another", "DESTINATION_DENIED", headers={"Host": "denied.test"}),
    Case("Host names another port", "DESTINATION_DENIED", headers={"Host": "api.test:1"}),
    Case("SNI fronts for another", "DESTINATION_DENIED", options={"sni": "other.test"}),
    Case("plain HTTP in a tunnel", "EGRESS_DENIED", options={"tls": False}, http1_only=True),
    Case("plain HTTP by its own rule", None, options=PLAIN, http1_only=True),
    Case("fragment", "DESTINATION_DENIED", path="/a#b"),
    Case("escapes are kept", None, path="/@scope%2fname?a=%7e", check=lambda s, a: s.target == "/@scope%2fname?a=%7e"),
    # Headers
    *[
        Case(f"header {name}", "HEADER_DENIED", headers={name: "x"}, http1_only=name == "Proxy-Connection")
        for name in [
            *("Proxy-Authorization", "Proxy-Connection", "X-Egress-Error", "Forwarded", "Via", "X-Forwarded-For"),
            *("X_Forwarded_Host", "X-Real-IP", "X-HTTP-Method-Override", "X-Original-URL", "X-Debug-Level"),
        ]
    ],
    Case("forbidden header on CONNECT", "HEADER_DENIED", options={"extra": "Proxy-Other: 1\r\n"}),
    Case("Proxy-Connection on CONNECT", None, options={"extra": "Proxy-Connection: Keep-Alive\r\n"}),
    Case("permitted header", None, headers={"X-Forwarded-Proto": "a"}, check=lambda s, a: "x-forwarded-proto" in s.headers),
    Case(
        "hop-by-hop headers stay behind",
        None,
        headers={"Proxy-Connection": "a", "Connection": "X-Hop", "X-Hop": "1", "Keep-Alive": "5", "X-Kept": ""},
        options=PLAIN,
        http1_only=True,
        check=lambda s, a: list(s.headers) == ["host", "x-kept"],
    ),
    Case(
        "zstd is not offered",
        None,
        headers={"Accept-Encoding": "gzip, zstd, br;q=0.5"},
        check=lambda s, a: s.headers["accept-encoding"] == "gzip, br;q=0.5",
    ),
    Case(
        "an upstream's error passes, but cannot pose as the broker's",
        None,
        reply=Reply(b"no", {"X-Egress-Error": "TOOL_VENDOR_DLP_BLOCKED", "Retry-After": "3"}, 503),
        check=lambda s, a: (a.status, a.body, a.headers["retry-after"]) == (503, b"no", "3"),
    ),
    # Substitution
    Case("bearer", None, headers=BEARER, check=lambda s, a: s.headers["authorization"] == f"Bearer {KEY}"),
    Case(
        "bearer over http to loopback",
        None,
        headers=BEARER,
        options=PLAIN,
        http1_only=True,
        check=lambda s, a: KEY in s.headers["authorization"],
    ),
    Case(
        "basic, both halves",
        None,
        headers={"Authorization": basic("scrydon_secret_key:scrydon_secret_any")},
        check=lambda s, a: s.headers["authorization"] == basic(f"{KEY}:{AWKWARD}"),
    ),
    Case("header", None, headers={"x-api-key": "k=scrydon_secret_any"}, check=lambda s, a: s.headers["x-api-key"] == f"k={AWKWARD}"),
    Case(
        "query",
        None,
        path="/?a=1&key=scrydon_secret_any&b",
        check=lambda s, a: parse_qs(s.target[2:], True) == {"a": ["1"], "key": [AWKWARD], "b": [""]},
    ),
    Case(
        "path",
        None,
        path="/botscrydon_secret_any/me",
        check=lambda s, a: [unquote(part) for part in s.target.split("/")] == ["", f"bot{AWKWARD}", "me"],
    ),
    post("JSON body", None, b'{"k": "scrydon_secret_any"}', JSON, check=lambda s, a: json.loads(s.body) == {"k": AWKWARD}),
    post(
        "form body",
        None,
        b"k=scrydon_secret_any",
        {"Content-Type": "application/x-www-form-urlencoded"},
        check=lambda s, a: parse_qs(s.body.decode()) == {"k": [AWKWARD]},
    ),
    post("body split in chunks", None, [b"<scrydon_sec", b"ret_an", b"y>"], check=lambda s, a: s.body.decode() == f"<{AWKWARD}>"),
    post(
        "gzipped body",
        None,
        gzip.compress(b"scrydon_secret_any"),
        GZIP,
        check=lambda s, a: s.body.decode() == AWKWARD and "content-encoding" not in s.headers,
    ),
    post("placeholder as text", None, b"scrydon_secret_any scrydon_secret_x", path="/chat", check=lambda s, a: s.body == b"scrydon_secret_any scrydon_secret_x"),
    Case("unknown placeholder", "UNKNOWN_CREDENTIAL_PLACEHOLDER", headers={"Authorization": "Bearer scrydon_secret_x"}),
    Case("longest match", "UNKNOWN_CREDENTIAL_PLACEHOLDER", headers={"Authorization": "Bearer scrydon_secret_key2"}),
    Case("padded inside Basic", "CREDENTIAL_PLACEMENT_DENIED", headers={"Authorization": basic("....scrydon_secret_key:x")}),
    Case("unknown inside Basic", "UNKNOWN_CREDENTIAL_PLACEHOLDER", headers={"Authorization": basic("u:scrydon_secret_x")}),
    Case("optional and unset", "UNKNOWN_CREDENTIAL_PLACEHOLDER", headers={"Authorization": "Bearer scrydon_secret_absent"}),
    post("unknown in the body", "UNKNOWN_CREDENTIAL_PLACEHOLDER", b"scrydon_secret_x"),
    Case("another host", "CREDENTIAL_PLACEMENT_DENIED", host="other.test", headers=BEARER),
    Case("another header", "CREDENTIAL_PLACEMENT_DENIED", headers={"X-Api-Key": "scrydon_secret_key"}),
    Case("bearer not permitted", "CREDENTIAL_PLACEMENT_DENIED", headers={"Authorization": "Bearer scrydon_secret_any"}),
    Case("another parameter", "CREDENTIAL_PLACEMENT_DENIED", path="/?q=scrydon_secret_any"),
    Case("parameter's name", "CREDENTIAL_PLACEMENT_DENIED", path="/?scrydon_secret_any=1"),
    Case("header's name", "CREDENTIAL_PLACEMENT_DENIED", headers={"scrydon_secret_any": "1"}),
    Case("path not permitted", "CREDENTIAL_PLACEMENT_DENIED", path="/scrydon_secret_key"),
    Case("after half an escape", "CREDENTIAL_PLACEMENT_DENIED", path="/?key=%4scrydon_secret_any"),
    post("body not permitted", "CREDENTIAL_PLACEMENT_DENIED", b"scrydon_secret_key"),
    # Outbound DLP
    Case("token in the path", "DLP_BLOCKED", path=f"/{TOKEN}"),
    Case("token in the query, escaped", "DLP_BLOCKED", path="/?q=" + "".join(f"%{b:02x}" for b in token)),
    Case("token in a header", "DLP_BLOCKED", headers={"Cookie": f"a={TOKEN}"}),
    Case("token as a header's name", "DLP_BLOCKED", headers={TOKEN: "1"}),
    Case("token inside Basic", "DLP_BLOCKED", headers={"Authorization": basic(f"x:{TOKEN}")}),
    post("token in the body", "DLP_BLOCKED", b"x " * 300_000 + token),
    post("token split in chunks", "DLP_BLOCKED", [token[:9], token[9:]]),
    post("token in gzip", "DLP_BLOCKED", gzip.compress(token), GZIP),
    post("token in the second gzip member", "DLP_BLOCKED", gzip.compress(b"a ") + gzip.compress(token), GZIP),
    post("token in gzip's file name", "DLP_BLOCKED", gzip_named(token), GZIP),
    post("token in deflate", "DLP_BLOCKED", zlib.compress(token), {"Content-Encoding": "deflate"}),
    post("token in brotli", "DLP_BLOCKED", brotli.compress(token * 9), {"Content-Encoding": "br"}),
    post("token in zstd", "DLP_BLOCKED", zstd.compress(token * 9), {"Content-Encoding": "zstd"}),
    post("token in a Connect message", "DLP_BLOCKED", framed(brotli.compress(token * 9)), CONNECT | {"Connect-Content-Encoding": "br"}),
    post("token in two layers", "DLP_BLOCKED", brotli.compress(gzip.compress(token)), {"Content-Encoding": "gzip, br"}),
    post("bound secret, to its own host", "DLP_BLOCKED", key),
    post("bound secret in base64", "DLP_BLOCKED", base64.b64encode(b"x" + key)),
    post("bound secret under report", "DLP_BLOCKED", key, path="/report"),
    post("author's pattern", "DLP_BLOCKED", b"about ORION-123456."),
    post("pattern behind a false marker", "DLP_BLOCKED", b"REDACTED-ORION-123456"),
    post("token in a zip in base64", "DLP_BLOCKED", base64.b64encode(zipped(token))),
    post("archive bomb", "REQUEST_TOO_LARGE", zipped(bytes(5_000_000))),
    post("reported only", None, token, path="/report"),
    post("skipped detector", None, token, path="/skip"),
    post("placeholders come before DLP", "UNKNOWN_CREDENTIAL_PLACEHOLDER", [token + b"\n", b"scrydon_secret_x"]),
    # Bodies and sizes
    post("every byte", None, ALL_BYTES * 9, check=lambda s, a: s.body == ALL_BYTES * 9),
    post("every byte, chunked", None, [ALL_BYTES] * 9, check=lambda s, a: s.body == ALL_BYTES * 9),
    post("empty body", None, b"", check=lambda s, a: s.headers["content-length"] == "0"),
    post("gzip goes as it came", None, gzip_named(b"a"), GZIP, check=lambda s, a: s.body[10:12] == b"a\0"),
    post("at the limit", None, bytes(100), path="/small"),
    post("declared too large", "REQUEST_TOO_LARGE", bytes(101), path="/small"),
    post("chunked too large", "REQUEST_TOO_LARGE", [bytes(60)] * 2, path="/small"),
    post("far too large", "REQUEST_TOO_LARGE", bytes(3_000_000)),
    post("bomb", "REQUEST_TOO_LARGE", gzip.compress(bytes(50_000_000)), GZIP),
    Case("body on GET", "REQUEST_INVALID", body=b"x"),
    Case("chunked body on GET", "REQUEST_INVALID", body=[b"x"]),
    post("unknown encoding", "REQUEST_INVALID", b"x", {"Content-Encoding": "rot13"}),
    post("corrupt gzip", "REQUEST_INVALID", b"not gzip", GZIP),
    post("truncated gzip", "REQUEST_INVALID", gzip.compress(b"abc")[:-4], GZIP),
    post("bytes after gzip", "REQUEST_INVALID", gzip.compress(b"abc") + b"trailing", GZIP),
    Case("head too large", "REQUEST_TOO_LARGE", headers={"X-Big": "x" * 70_000}, http1_only=True),
    Case("budget", "EGRESS_BUDGET_EXHAUSTED", path="/budget"),
    # Responses
    *[
        returns(f"echo {name}", "RESPONSE_SECRET_BLOCKED", b"bad: " + echo, status=400)
        for name, echo in {
            "raw": key,
            "hex": key.hex().upper().encode(),
            "base64": base64.b64encode(b"user:" + key),
            "wrapped base64": base64.encodebytes(bytes(40) + key),
            "percent": quote(AWKWARD).encode(),
            "JSON": json.dumps(AWKWARD).encode(),
            "shape": token,
            "author's pattern": b"BADGE-123456",
        }.items()
    ],
    returns("echo in a header", "RESPONSE_SECRET_BLOCKED", b"", {"Set-Cookie": f"k={KEY}"}),
    returns("echo in the status line", "RESPONSE_SECRET_BLOCKED", reason=key),
    returns("echo in a trailer", "RESPONSE_SECRET_BLOCKED", trailers={"X-Sum": KEY}),
    returns("echo in an interim response", "RESPONSE_SECRET_BLOCKED", interim=[(103, {"Link": KEY})]),
    returns("echo in gzip", "RESPONSE_SECRET_BLOCKED", gzip.compress(key * 3), GZIP),
    returns("echo in gzip's file name", "RESPONSE_SECRET_BLOCKED", gzip_named(key), GZIP),
    returns("echo in brotli", "RESPONSE_SECRET_BLOCKED", brotli.compress(key * 9), {"Content-Encoding": "br"}),
    returns("echo in a gRPC-Web message", "RESPONSE_SECRET_BLOCKED", framed(gzip.compress(key * 9)), GRPC_WEB),
    returns("echo in gRPC-Web's trailers", "RESPONSE_SECRET_BLOCKED", framed(gzip.compress(key * 9), 0x81), GRPC_WEB),
    returns("echo at the end of a Connect stream", "RESPONSE_SECRET_BLOCKED", framed(gzip.compress(key * 9), 3), CONNECT | {"Connect-Content-Encoding": "gzip"}),
    returns("echo in gRPC-Web as text", "RESPONSE_SECRET_BLOCKED", base64.b64encode(framed(gzip.compress(key * 9))), GRPC_WEB),
    Case("JSON from a gRPC gateway", None, reply=Reply(b"{}", JSON | {"grpc-encoding": "gzip"}), check=lambda s, a: a.body == b"{}"),
    Case("clean gRPC-Web", None, reply=Reply(CLEAN_MESSAGES, GRPC_WEB), check=lambda s, a: a.body == CLEAN_MESSAGES),
    returns("echo in zstd", "RESPONSE_SECRET_BLOCKED", zstd.compress(key * 9), {"Content-Encoding": "zstd"}),
    returns("echo under report", "RESPONSE_SECRET_BLOCKED", key, path="/report"),
    returns("shape under report", None, token, path="/report"),
    returns("outbound patterns stay outbound", None, b"ORION-123456"),
    returns("undecodable", "RESPONSE_SECRET_BLOCKED", b"x", {"Content-Encoding": "compress"}),
    returns("response at the limit", None, bytes(100), path="/small"),
    returns("response declared too large", "RESULT_TOO_LARGE", bytes(101), path="/small"),
    returns("response chunked too large", "RESULT_TOO_LARGE", [bytes(60)] * 2, path="/small"),
    returns("response bomb", "RESULT_TOO_LARGE", gzip.compress(bytes(50_000_000)), GZIP),
    Case("HEAD of something large", None, "HEAD", "/small", reply=Reply(bytes(999)), check=lambda s, a: a.headers["content-length"] == "999"),
    Case("gzip comes as it went", None, reply=Reply(gzip_named(b"a"), GZIP), check=lambda s, a: a.body[10:12] == b"a\0"),
    Case("no content", None, reply=Reply(b"", status=204), check=lambda s, a: a.status == 204),
    # Redirects
    redirect("relative", None, "../elsewhere?x=1"),
    redirect("to an allowed host", None, "https://other.test:{port}/"),
    redirect("303 turns POST into GET", None, "https://paths.test:{port}/v1/x/issues", 303, "POST"),
    redirect("307 keeps POST", "REDIRECT_DENIED", "https://paths.test:{port}/v1/x/issues", 307, "POST"),
    redirect("to an unlisted host", "REDIRECT_DENIED", "https://denied.test:{port}/"),
    redirect("scheme-relative", "REDIRECT_DENIED", "//denied.test:{port}/"),
    redirect("to a denied path", "REDIRECT_DENIED", "/admin/users"),
    redirect("to a private address", "REDIRECT_DENIED", "https://private.test:{port}/"),
    redirect("down to http", "REDIRECT_DENIED", "http://api.test:{port}/"),
    redirect("backslash", "REDIRECT_DENIED", "/\\denied.test/"),
    redirect("three slashes", "REDIRECT_DENIED", "///denied.test/"),
    redirect("user name", "REDIRECT_DENIED", "https://api.test:{port}@denied.test/"),
    redirect("another scheme", "REDIRECT_DENIED", "file:///etc/passwd"),
    redirect("with the secret", "RESPONSE_SECRET_BLOCKED", f"https://denied.test/?k={KEY}"),
    # Broken upstreams
    returns("garbage that quotes the secret", "EGRESS_FAILED", [b"oops " + key + b"\r\n\r\n"], raw=True),
    returns("shorter than declared", "EGRESS_FAILED", [b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nab"], raw=True),
    returns("switches protocol unasked", "EGRESS_FAILED", [b"HTTP/1.1 101 OK\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n"], raw=True),
]  # fmt: skip


@pytest.fixture(scope="module")
def upstreams():
    with contextlib.closing(Upstream()) as secure, contextlib.closing(Upstream(tls=False)) as plain:
        yield secure, plain


@pytest.fixture(scope="module", params=HOSTS)
def broker(request, upstreams, tmp_path_factory):
    broker = Broker(
        tmp_path_factory.mktemp("table"), policy(*(up.port for up in upstreams)), host=request.param
    )
    yield broker
    broker.stop()
    assert "Traceback" not in broker.log, broker.log
    assert TOKEN.lower() not in broker.audit_file.read_text().lower()


@pytest.mark.parametrize(
    ("case", "http2"),
    [
        pytest.param(case, http2, id=f"{case.name}-{'h2' if http2 else 'h1'}")
        for case in CASES
        for http2 in ([False] if case.http1_only else [False, True])
    ],
)
def test_case(broker, upstreams, case, http2):
    upstream = upstreams[case.options == PLAIN]
    upstream.reset()
    upstream.reply = case.reply or Reply()
    before = broker.audit_file.read_bytes().count(b"\n")

    authority = f"{case.host}:{upstream.port}"
    answer = fetch(
        broker, authority, case.method, case.path, case.headers, case.body, http2=http2, **case.options
    )

    assert answer.complete
    assert answer.code == case.code, broker.records()[-1]
    assert key not in answer.everything()
    sent = case.code is None or case.reply is not None
    assert len(upstream.seen) == sent
    assert sent or upstream.connections == 0
    if case.check:
        assert case.check(upstream.seen[0], answer), (upstream.seen[0], answer)
    (record,) = broker.records(before)
    assert (record["decision"], record["status"]) == ("deny" if case.code else "allow", answer.status)
    if case.code:
        code = Code[case.code]
        assert answer.status == code.status
        assert http2 or answer.reason == code.text
        assert answer.headers["x-egress-sent"] == str(sent).lower()
        assert answer.headers["x-egress-request-id"] == record["requestId"]
        assert answer.json() == {
            "success": False,
            "output": {},
            "error": record["code"],
            "message": code.message,
            "metadata": {"retryable": case.code == "EGRESS_FAILED"},
        }

    upstreams[0].reply = Reply()
    assert fetch(broker, f"api.test:{upstreams[0].port}", http2=http2).body == b"ok"


def reply_of(case):
    reply = case.reply or Reply()
    return reply(SimpleNamespace(headers={"host": "api.test:8443"})) if callable(reply) else reply


def can_be_made_up(case):
    """A policy's test has a URL, headers and a body. It has no CONNECT, framing or status line of its own."""
    reply = reply_of(case)
    whole = all(isinstance(body, bytes) for body in (case.body or b"", reply.body))
    plain = not (reply.raw or reply.trailers or reply.interim) and reply.reason == b"OK"
    return whole and plain and case.options in ({}, PLAIN) and "#" not in case.path


@pytest.mark.parametrize("case", list(filter(can_be_made_up, CASES)), ids=lambda case: case.name)
def test_offline_equals_live(case, tmp_path):
    reply = reply_of(case)
    (tmp_path / "upstream-ca.pem").write_bytes(CA.pem)
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump(policy(8443, 8080)))

    def text(headers):
        return tuple(
            (name.decode(), value.decode(errors="surrogateescape")) for name, value in _encode(headers)
        )

    origin = f"http://{case.host}:8080" if case.options == PLAIN else f"https://{case.host}:8443"
    request = Request(origin + case.path, case.method, text(case.headers), case.body or b"")
    offline = Offline(
        load_policy(tmp_path / "policy.yaml"), secrets={"key": key, "poster": key, "any": AWKWARD.encode()}
    )
    ((outcome,),) = offline.run([Step(request, Response(reply.status, text(reply.headers), reply.body))])
    assert outcome.verdict == (Code[case.code].text if case.code else "allow")
    assert bool(outcome.received) == (case.code is None or case.reply is not None)
