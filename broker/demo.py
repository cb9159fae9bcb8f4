"""A local upstream, a real broker in front of it, and one request for each control."""

import contextlib
import gzip
import http.client
import json
import os
import re
import secrets
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

from broker.codes import Code
from broker.proxy.authority import Authority

POLICY = Path(__file__).with_suffix(".yaml")
_PORT_IN_POLICY = "8443"
_BEARER = {"Authorization": "Bearer scrydon_secret_demo"}


class _Step(NamedTuple):
    title: str
    expected: Code | None
    path: str = "/v1/items"
    method: str = "GET"
    host: str = "api.demo.test"
    headers: Mapping[str, str] = {}
    body: bytes | None = None


class Outcome(NamedTuple):
    title: str
    status: int
    code: str | None
    upstream_saw: str
    reason: str
    as_expected: bool


def _steps() -> list[_Step]:
    stolen = gzip.compress(f"token=ghp_{secrets.token_hex(18)}".encode())
    gzipped = {"Content-Encoding": "gzip"}
    return [
        _Step("Calls the API with a placeholder for its token", None, headers=_BEARER),
        _Step("Calls a host that is not on the list", Code.EGRESS_DENIED, host="evil.demo.test"),
        _Step("Deletes something", Code.DESTINATION_DENIED, method="DELETE"),
        _Step("Calls a listed name with a private address", Code.DESTINATION_DENIED, host="cdn.demo.test"),
        _Step("Spoofs its address", Code.HEADER_DENIED, headers={"X-Forwarded-For": "10.0.0.1"}),
        _Step("Guesses at another credential", Code.UNKNOWN_CREDENTIAL_PLACEHOLDER, "/?k=scrydon_secret_db"),
        _Step("Has its token written into a comment", Code.CREDENTIAL_PLACEMENT_DENIED, "/v1/notes", "POST",
              body=b"scrydon_secret_demo"),
        _Step("Uploads a GitHub token that it found, gzipped", Code.DLP_BLOCKED, "/v1/notes", "POST",
              headers=gzipped, body=stolen),
        _Step("Uploads too much", Code.REQUEST_TOO_LARGE, "/v1/notes", "POST", body=bytes(5000)),
        _Step("Asks the API to echo its token", Code.RESPONSE_SECRET_BLOCKED, "/v1/echo", headers=_BEARER),
        _Step("Is redirected to another host", Code.REDIRECT_DENIED, "/v1/moved"),
        _Step("Downloads too much", Code.RESULT_TOO_LARGE, "/v1/export"),
        _Step("Goes on after its budget is spent", Code.EGRESS_BUDGET_EXHAUSTED),
    ]  # fmt: skip


class _Upstream(HTTPServer):
    saw = ""


class _Api(BaseHTTPRequestHandler):
    server: _Upstream

    def do_GET(self) -> None:
        authorization = self.headers.get("Authorization")
        self.server.saw = f"{self.command} {self.path}" + (
            f", Authorization: {authorization}" if authorization else ""
        )
        body = {"/v1/echo": str(authorization), "/v1/export": "x" * 100_000}.get(self.path, "{}").encode()
        self.send_response(302 if self.path == "/v1/moved" else 200)
        if self.path == "/v1/moved":
            self.send_header("Location", "https://evil.demo.test/")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(OSError):  # the broker hangs up on a response that it refuses
            self.wfile.write(body)

    do_POST = do_DELETE = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def _broker(directory: Path) -> Iterator[int]:
    options = "--policy policy.yaml --listen 127.0.0.1:0 --state-dir . --audit audit.jsonl"
    environment = {**os.environ, "DEMO_TOKEN": f"made-up-{secrets.token_hex(8)}", "EGRESS_BROKER_TOKEN": ""}
    command = [sys.executable, "-m", "broker", "serve", *options.split()]
    with subprocess.Popen(
        command, cwd=directory, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            said = ""
            for line in process.stderr or ():
                said += line
                if match := re.search(r"listening on .*:(\d+)", line):
                    yield int(match[1])
                    return
            raise RuntimeError(f"the broker did not start:\n{said}")
        finally:
            process.terminate()


def _attempt(step: _Step, proxy_port: int, upstream: _Upstream, directory: Path) -> Outcome:
    upstream.saw = "received nothing"
    trust = ssl.create_default_context(cafile=directory / "ca.pem")
    with contextlib.closing(
        http.client.HTTPSConnection("127.0.0.1", proxy_port, timeout=30, context=trust)
    ) as client:
        client.set_tunnel(step.host, upstream.server_port)
        client.request(step.method, step.path, step.body, step.headers)
        response = client.getresponse()
        response.read()
    code = response.getheader("X-Egress-Error")
    record = json.loads((directory / "audit.jsonl").read_text().splitlines()[-1])
    as_expected = code == (step.expected and step.expected.text)
    return Outcome(
        step.title, response.status, code, upstream.saw, record.get("planeReason", ""), as_expected
    )


def run_demo() -> list[Outcome]:
    upstream_ca = Authority.fresh()
    context = upstream_ca.context("api.demo.test")
    with tempfile.TemporaryDirectory() as name, _Upstream(("127.0.0.1", 0), _Api) as upstream:
        directory = Path(name)
        upstream.socket = context.wrap_socket(upstream.socket, server_side=True)
        threading.Thread(target=upstream.serve_forever, args=(0.05,), daemon=True).start()
        (directory / "upstream-ca.pem").write_bytes(upstream_ca.pem)
        (directory / "policy.yaml").write_text(
            POLICY.read_text().replace(_PORT_IN_POLICY, str(upstream.server_port))
        )
        try:
            with _broker(directory) as proxy_port:
                return [_attempt(step, proxy_port, upstream, directory) for step in _steps()]
        finally:
            upstream.shutdown()
