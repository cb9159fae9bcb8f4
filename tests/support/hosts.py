"""`egress-broker host` as a process, and a client of its control API."""

import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import httpx
import jsonschema
import yaml

from tests.support.brokers import ROOT, Broker, eventually, policy_for
from tests.support.processes import BIN, clean_environment, launch
from tests.support.tokens import KEY
from tests.support.upstream import CA

DOCUMENT = json.loads((ROOT / "docs/openapi.json").read_text())
STORE_KEY = {"EGRESS_BROKER_STORE_KEY": "k" * 32}
BEARER = {"Authorization": "Bearer scrydon_secret_key"}


def grant_policy(port, **sections):
    return yaml.safe_dump(
        {
            "version": 1,
            "allow": [f"api.test:{port}"],
            "credentials": {"key": {"hosts": ["api.test"], "env": "KEY"}},
            **sections,
        }
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Host:
    records, record, admin, metric, log = (
        Broker.records,
        Broker.record,
        Broker.admin,
        Broker.metric,
        Broker.log,
    )

    def __init__(self, directory, *arguments, base=(), environment=(), before=()):
        self.directory, self.audit_file, self.socket = (
            directory,
            directory / "audit.jsonl",
            directory / "control",
        )
        (directory / "upstream-ca.pem").write_bytes(CA.pem)
        self.write_base(**dict(base))
        command = [
            *before,
            BIN / "egress-broker",
            "host",
            "--base-policy",
            "base.yaml",
            "--audit",
            "audit.jsonl",
        ]
        command += ["--control", "unix:control", "--admin", "127.0.0.1:0", *arguments]
        self.process = launch(command, directory, clean_environment(**dict(environment)), directory / "log")
        self.control = eventually(
            lambda: re.search(r"control API on (\S+)\n", self.log) or self.process.poll()
        )
        assert self.process.poll() is None, self.log
        self.admin_port = int(re.search(r"health on http://[\d.]+:(\d+)", self.log)[1])
        limits = httpx.Limits(max_connections=None)
        transport = httpx.HTTPTransport(uds=str(self.socket), limits=limits, verify=False)  # it has no TLS
        self.http = httpx.Client(transport=transport, base_url="http://control", timeout=60, trust_env=False)

    def write_base(self, network=(), **sections):
        base = {"version": 1, "network": policy_for(network=dict(network))["network"], **sections}
        (self.directory / "base.yaml").write_text(yaml.safe_dump(base))

    def ask(self, method, path, body=None):
        """Every answer must be as the OpenAPI document says. `code` is that of a failure, without its prefix."""
        response = self.http.request(method, f"/v1{path}", json=body)
        responses = DOCUMENT["paths"][re.sub(r"^(/\w+)/[^/]+", r"\1/{id}", path).join(("/v1", ""))][
            method.lower()
        ]["responses"]
        schema = responses.get(str(response.status_code), responses["default"])["content"][
            "application/json"
        ]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": DOCUMENT["components"]}).validate(
            response.json()
        )
        assert KEY not in response.text
        code = response.json().get("error", "").removeprefix("TOOL_VENDOR_") or None
        return SimpleNamespace(
            **response.json(), code=code, status=response.status_code, headers=response.headers
        )

    def create(self, listen="127.0.0.1:0", **more):
        """What comes back can stand for a broker in `fetch`."""
        sandbox = self.ask("POST", "/sandboxes", {"listen": listen, **more})
        if not sandbox.code:
            sandbox.ca = self.directory / f"{sandbox.id}.pem"
            sandbox.ca.write_text(sandbox.caPem)
            kind, _, rest = sandbox.listen.rpartition(":")
            sandbox.address = rest if kind == "unix" else ("127.0.0.1", int(rest))
        return sandbox

    def issue(self, policy, secret=KEY, **more):
        return self.ask(
            "POST", "/grants", {"policy": policy, "secrets": {"key": secret} if secret else {}, **more}
        )

    def install(self, sandbox, grant):
        return self.ask("POST", f"/sandboxes/{sandbox.id}/grant", {"grant": grant.id})

    def ready(self, policy, secret=KEY, listen="127.0.0.1:0", **more):
        sandbox = self.create(listen)
        installed = self.install(sandbox, self.issue(policy, secret, **more))
        assert installed.code is None, installed
        sandbox.env = installed.env
        return sandbox

    def read(self, sandbox):
        return self.ask("GET", f"/sandboxes/{sandbox.id}")

    def destroy(self, sandbox):
        return self.ask("DELETE", f"/sandboxes/{sandbox.id}")

    def refresh(self):
        os.kill(self.process.pid, signal.SIGHUP)

    def stop(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
        assert KEY not in self.log and "Traceback" not in self.log and "failed with" not in self.log, self.log
