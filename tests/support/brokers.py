"""Broker processes, on either host."""

import functools
import json
import re
import time
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.processes import BIN, clean_environment, complete, launch
from tests.support.tokens import SECRETS
from tests.support.upstream import CA

ROOT = Path(__file__).parents[2]
# Every name that a test uses is fixed to loopback, so even a broken guard makes no DNS query.
NAMES = ["api.test", "other.test", "denied.test", "a.cdn.test", "cdn.test", "paths.test", "private.test"]
HOSTS = ["serve", pytest.param("mitmdump", marks=pytest.mark.slow)]


def eventually(check, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if result := check():
            return result
        time.sleep(0.01)
    raise AssertionError("it never happened")


def policy_for(*ports, **sections):
    """Allows api.test on each port, with the credential `key`, unless `sections` says otherwise."""
    return {
        "version": 1,
        "allow": [f"{scheme}://api.test:{port}" for port in ports for scheme in ("https", "http")],
        "credentials": {
            "key": {"from": {"env": "KEY"}, "hosts": ["api.test"], "auth": ["bearer", "basic", "body"]}
        },
        **sections,
        "network": {
            "allow_private": ["127.0.0.1/32"],
            "hosts": dict.fromkeys(NAMES, "127.0.0.1"),
            "ca_file": "upstream-ca.pem",
            **sections.get("network", {}),
        },
    }


class Broker:
    def __init__(self, directory, policy, *arguments, host="serve", environment=(), wait=True, before=()):
        self.directory, self.host, self.arguments = directory, host, arguments
        self.policy_file, self.audit_file = directory / "policy.yaml", directory / "audit.jsonl"
        self.write_policy(policy)
        (directory / "upstream-ca.pem").write_bytes(CA.pem)
        if host == "serve":
            self.ca = directory / "state/ca.pem"
            command = [BIN / "egress-broker", "serve", "--policy", self.policy_file, "--state-dir", "state"]
            command += ["--audit", self.audit_file, "--admin", "127.0.0.1:0"]
            command += [] if "--listen" in arguments else ["--listen", "127.0.0.1:0"]
        else:
            self.ca = directory / "state/mitmproxy-ca-cert.pem"
            command = [BIN / host, "-s", ROOT / "addons/load.py", "-p", "0", "--set", "confdir=state"]
            command += [
                "--set",
                f"egress_policy={self.policy_file}",
                "--set",
                f"egress_audit={self.audit_file}",
            ]
            command += ["--set", "egress_admin=127.0.0.1:0"]
            arguments = [a for old in arguments for a in (["--set"] if old == "--addon" else [old])]
            arguments = [f"egress_addons={a}" if isinstance(a, Path) else a for a in arguments]
        environment = clean_environment(**SECRETS | dict(environment))
        self.process = launch([*before, *command, *arguments], directory, environment, directory / "log")
        if wait:
            self._wait_until_listening()

    def _wait_until_listening(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"egress-broker: listening on (?:unix:([^\s,]+)|([\d.]+):(\d+))\b.*\n", self.log)

        match = eventually(listening)
        self.address = match[1] or ("127.0.0.1", int(match[3]))
        self.url = match[1] or f"http://127.0.0.1:{match[3]}"
        self.admin_port = int(re.search(r"health on http://[\d.]+:(\d+)", self.log)[1])

    def write_policy(self, policy):
        self.policy_file.write_text(policy if isinstance(policy, str) else yaml.safe_dump(policy))

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @functools.cached_property
    def _client_variables(self):
        options = [
            "--policy",
            self.policy_file,
            "--proxy-url",
            self.url,
            "--ca-path",
            self.ca,
            "--format",
            "json",
        ]
        printed = complete([BIN / "egress-broker", "env", *options], self.directory, clean_environment())
        assert printed.returncode == 0, printed.stderr
        return json.loads(printed.stdout)

    def client_environment(self, **extra):
        """What `egress-broker env` prints, with none of this machine's own proxy or package settings."""
        return clean_environment(**self._client_variables, **extra)

    def records(self, skip=0):
        return [json.loads(line) for line in self.audit_file.read_text().split("\n")[skip:-1]]

    def record(self, count=None):
        """The last record, once there are `count`."""
        return eventually(lambda: self.records((count or 1) - 1))[-1]

    def admin(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.admin_port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name):
        match = re.search(
            rf"^egress_broker_{re.escape(name)} (\S+)$", self.admin("/metrics")[1], re.MULTILINE
        )
        return match and float(match[1])

    def memory(self, kind="VmHWM"):
        """In MiB; by default the most that was ever resident."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{kind}:\s*(\d+)", status)[1]) / 1024

    def stop(self):
        self.process.kill()
        self.process.wait()
        seen = self.log + (self.audit_file.read_text() if self.audit_file.is_file() else "")
        assert not [name for name, secret in SECRETS.items() if secret in seen], "a secret was logged"
