"""The files in deploy/, each checked with its own tool."""

import re
import socket
import subprocess

import kubernetes_validate
import yaml

from broker.codes import Code
from broker.policy.load import load_policy
from tests.support.brokers import ROOT, eventually
from tests.support.client import fetch
from tests.support.processes import BIN

DEPLOY = ROOT / "deploy"
OBJECTS = list(yaml.safe_load_all((DEPLOY / "kubernetes/sandbox.yaml").read_text()))


def named(kind, name):
    (found,) = [each for each in OBJECTS if (each["kind"], each["metadata"]["name"]) == (kind, name)]
    return found


def test_kubernetes(write):
    for each in OBJECTS:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    assert load_policy(write("policy.yaml", named("ConfigMap", "egress-policy")["data"]["policy.yaml"])).allow
    pod = named("Deployment", "sandbox")["spec"]["template"]
    policies = [each["spec"] for each in OBJECTS if each["kind"] == "NetworkPolicy"]
    applying = [
        spec
        for spec in policies
        if spec["podSelector"].get("matchLabels", {}).items() <= pod["metadata"]["labels"].items()
    ]
    broker = named("Deployment", "egress-broker")["spec"]["template"]["metadata"]["labels"]
    assert [rule for spec in applying for rule in spec.get("egress", ())] == [
        {"to": [{"podSelector": {"matchLabels": broker}}], "ports": [{"port": 3128, "protocol": "TCP"}]}
    ]
    assert "egress-secrets" not in str(pod) and "tls.key" not in str(pod)


def test_systemd_units(program, write, tmp_path):
    for unit in DEPLOY.glob("*/*.service"):
        text = (
            unit.read_text()
            .replace("/opt/egress-broker/bin", str(BIN))
            .replace("/usr/bin/socat", "/bin/true")
        )
        result = subprocess.run(
            [program("systemd-analyze"), "verify", write(unit.name, text)], capture_output=True, text=True
        )
        assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


def test_systemd_is_told_when_the_host_is_ready(start_host, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        start_host(environment={"NOTIFY_SOCKET": str(tmp_path / "notify")})
        assert manager.recv(99) == b"READY=1"


def test_alerts(program, write, host, api):
    rules = DEPLOY / "prometheus/alerts.yml"
    series = {
        'up{job="egress-broker"}': "0x30",
        "egress_broker_ready{}": "0x30",
        "egress_broker_audit_records_lost{}": "0x15 1x15",
        'egress_broker_requests_total{code="TOOL_VENDOR_DLP_BLOCKED"}': "_x15 1x15",
        'egress_broker_requests_total{code="TOOL_VENDOR_EGRESS_FAILED"}': "0+9x30",
        'egress_broker_sandbox_events_total{event="crashed"}': "0x15 1x15",
        'egress_broker_control_failures_total{code="TOOL_VENDOR_CLEANUP_FAILED"}': "0x15 1x15",
    }
    firing = {
        "expr": 'count(ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": "{}", "value": len(series)}],
    }
    healthy = {name: "1x30" if values == "0x30" else "0x30" for name, values in series.items()}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in given.items()],
            "promql_expr_test": [expected],
        }
        for given, expected in ((series, firing), (healthy, firing | {"exp_samples": []}))
    ]
    subprocess.run(
        [
            program("promtool"),
            "test",
            "rules",
            write("t.yml", yaml.safe_dump({"rule_files": [str(rules)], "tests": tests})),
        ],
        check=True,
    )

    fetch(host.create(), api)
    page = eventually(lambda: "requests_total{" in (text := host.admin("/metrics")[1]) and text)
    assert [
        name for name in re.findall(r"egress_broker_\w+", rules.read_text()) if f"# TYPE {name}" not in page
    ] == []
    assert f'control_failures_total{{code="{Code.CLEANUP_FAILED}"}} 0' in page
    subprocess.run([program("promtool"), "check", "metrics"], input=page, text=True, check=True)
