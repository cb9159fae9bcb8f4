"""`addons/load.py` refuses what it cannot police in stock mitmproxy."""

import os
import shutil
import socket

import pytest

from tests.support import brokers
from tests.support.brokers import eventually, policy_for
from tests.support.client import fetch
from tests.support.tokens import KEY

BEARER = {"Authorization": "Bearer scrydon_secret_key"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "emudhra=true"], "compromised"),
        (["--set", "emudhra_old=true"], "compromised"),
        (["--allow-hosts", "api.test"], "allow_hosts"),
        (["--ignore-hosts", ".*"], "ignore_hosts"),
        (["--set", "stream_large_bodies=1m"], "stream_large_bodies"),
        (["--ssl-insecure"], "ssl_insecure"),
        (["--proxyauth", "a:b"], "proxyauth"),
        (["--modify-headers", "/a/b"], "modify_headers"),
        (["--mode", "socks5@127.0.0.1:0"], "regular"),
        (["--listen-host", "0.0.0.0"], "loopback"),
        (["-s", "other.py"], "another script"),
    ],
)
@pytest.mark.slow
def test_unsafe_options(start, tmp_path, arguments, words):
    (tmp_path / "other.py").write_text("")
    broker = start(
        policy_for(),
        "--listen-host",
        "127.0.0.1",
        *arguments,
        "--no-server",
        host="mitmdump",
        directory=tmp_path,
        wait=False,
    )
    assert (broker.process.wait(30), words in broker.log) == (2, True), broker.log


@pytest.mark.parametrize("variable", ["SSLKEYLOGFILE", "EGRESS_BROKER_TOKEN"])
def test_unsafe_environment(start, variable):
    broker = start(policy_for(), host="mitmdump", environment={variable: "keys"}, wait=False)
    assert (broker.process.wait(30), variable in broker.log) == (2, True)


def test_a_bad_policy_stops_the_start(start):
    broker = start("version: 2", host="mitmdump", wait=False)
    assert (broker.process.wait(30), "TOOL_VENDOR_EGRESS_POLICY_UNAVAILABLE" in broker.log) == (2, True)


def test_it_listens_on_one_loopback_address(start):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", start(policy_for(), host="mitmdump").address[1]))


def test_no_saved_or_printed_flow_holds_a_secret(start, upstream):
    broker = start(policy_for(upstream.port), "-w", "flows", "--flow-detail", "4", host="mitmdump")
    assert fetch(broker, f"api.test:{upstream.port}", headers=BEARER).status == 200
    broker.process.terminate()
    assert broker.process.wait(30) == 0
    saved = (broker.directory / "flows").read_bytes()
    assert (b"scrydon_secret_key" in saved, KEY.encode() in saved) == (True, False)
    assert "scrydon_secret_key" in broker.log


def test_the_debug_log_holds_no_aws_signature(start, upstream, api):
    aws = {"key_id": "AKID", "services": ["s3"], "regions": ["auto"]}
    credential = {"from": {"env": "KEY"}, "hosts": ["api.test"], "aws": aws, "stamp": True}
    policy = policy_for(upstream.port, credentials={"aws": credential})
    broker = start(policy, "--set", "termlog_verbosity=debug", host="mitmdump")
    assert fetch(broker, api).status == 200
    broker.process.terminate()
    assert broker.process.wait(30) == 0
    assert upstream.seen[0].headers["authorization"][-64:] not in broker.log


@pytest.mark.parametrize(
    "change", [os.remove, lambda script: script.write_text("")], ids=["removed", "edited"]
)
def test_it_stops_rather_than_run_without_the_chain(start, tmp_path, monkeypatch, change):
    (tmp_path / "addons").mkdir()
    shutil.copy(brokers.ROOT / "addons/load.py", tmp_path / "addons")
    monkeypatch.setattr(brokers, "ROOT", tmp_path)
    broker = start(policy_for(), host="mitmdump")
    change(tmp_path / "addons/load.py")
    assert (broker.process.wait(30), "open proxy" in broker.log) == (2, True)


@pytest.mark.slow
def test_mitmweb(start, upstream):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        web_port = probe.getsockname()[1]
    options = ["--web-port", str(web_port), "--no-web-open-browser"]
    broker = start(policy_for(upstream.port, web_port), *options, host="mitmweb")
    assert eventually(lambda: fetch(broker, f"api.test:{upstream.port}", headers=BEARER)).body == b"ok"
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert fetch(broker, f"api.test:{web_port}", plain=True).code == "DESTINATION_DENIED"
