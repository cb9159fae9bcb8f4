"""A call id's answer, across repeats, races, restarts and hosts."""

import asyncio
import json
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from broker.calls.tables import FileTable
from tests.support.brokers import eventually
from tests.support.hosts import STORE_KEY
from tests.support.upstream import Reply


@pytest.fixture(params=["sqlite", "shared"])
def another_host(request, start_calls, tmp_path):
    """Each shares the ledger with the others."""
    options = (
        request.getfixturevalue("store").options
        if request.param == "shared"
        else ["--ledger", tmp_path / "one.db"]
    )
    return lambda: start_calls(None, *options, environment=STORE_KEY)


@pytest.mark.slow
def test_an_id_is_dispatched_once(another_host, upstream, api):
    hosts, script = [another_host(), another_host()], f"output = send('POST', 'https://{api}/', 'x')"
    upstream.reply = Reply(wait=1.2)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: hosts[n % 2].call("x/do", script, id="one"), range(8)))
    assert ({json.dumps([each.output, each.metadata]) for each in answers}, len(upstream.seen)) == (
        {json.dumps(["ok", answers[0].metadata])},
        1,
    )
    assert hosts[0].ask("GET", "/calls/one").output == "ok"
    others = [
        {"input": "pass"},
        {"input": script, "run": {"user": "ann"}},
        {"input": script, "run": {"tools": ["y/*"]}},
    ]
    assert [hosts[1].call("x/do", id="one", **other).code for other in others] == [
        "ALREADY_INVOKED",
        "ALREADY_INVOKED",
        "FORBIDDEN",
    ]
    assert (
        hosts[1].call("x/do", id="").code,
        hosts[0].ask("GET", "/calls/none").status,
        len(upstream.seen),
    ) == ("REQUEST_INVALID", 404, 1)

    upstream.reply = Reply(wait=threading.Event())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(hosts[0].call, "x/do", script, id="two")
        eventually(lambda: len(upstream.seen) == 2)
        assert hosts[1].ask("POST", "/calls/two/cancel").code == running.result().code == "CANCELLED"
    assert hosts[0].ask("GET", "/sandboxes").sandboxes == []


@pytest.mark.slow
def test_a_kill_after_dispatch_is_unknown_ever_after(another_host, upstream, api):
    first, script = another_host(), f"send('POST', 'https://{api}/', 'x')"
    upstream.reply = Reply(wait=threading.Event())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(first.call, "x/do", script, id="one")
        eventually(lambda: upstream.seen)
        first.process.send_signal(signal.SIGKILL)
        assert isinstance(running.exception(), httpx.TransportError)
    upstream.reply, second = Reply(), another_host()
    answers = [second.call("x/do", script, id="one") for _ in range(2)]
    assert [(each.code, each.status, each.metadata["retryable"]) for each in answers] == [
        ("EXEC_ACTION_EFFECT_UNKNOWN", 502, False)
    ] * 2
    assert (answers[0].metadata, len(upstream.seen)) == (answers[1].metadata, 1)


def test_a_cancel_that_overtakes_its_call_still_stops_it(start_calls, upstream, api):
    host = start_calls()
    assert host.ask("POST", f"/calls/{'x' * 201}/cancel").code == "PROTOCOL_INVALID"
    cancelled = host.ask("POST", "/calls/one/cancel")
    late = host.call("x/do", f"send('POST', 'https://{api}/', 'x')", id="one")
    assert (cancelled.code, late.code, late.metadata.get("dispatched")) == ("CANCELLED", "CANCELLED", None)
    assert not upstream.seen


def test_a_dead_store_sends_nothing(start_calls, store, upstream, api):
    host, script = start_calls(None, *store.options, environment=STORE_KEY), f"send('GET', 'https://{api}/')"
    assert host.call("x/do", "output = 'a private result'", id="a-private-id").success
    assert not any(b"private" in key + store.client.get(key) for key in store.client.scan_iter())
    store.process.kill()
    answers = [host.call("x/do", script, id="one"), host.call("x/do", script, {"turn": "1"})]
    assert [(each.code, each.metadata["retryable"]) for each in answers] == [
        ("GRANT_STORE_UNAVAILABLE", True),
        ("EXEC_ACTION_NOT_DISPATCHED", True),
    ]
    assert not upstream.seen


def test_shutdown_cancels_and_stores(start_calls, upstream, api, tmp_path):
    host, script = (
        start_calls(None, "--grace", "0", directory=tmp_path),
        f"send('GET', 'https://{api}/'); time.sleep(60)",
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(host.call, "x/do", script, id="one")
        eventually(lambda: upstream.seen)
        host.process.terminate()
        assert (running.result().code, host.process.wait()) == ("CANCELLED", 0)
    assert (
        start_calls(directory=tmp_path).call("x/do", script, id="one").metadata == running.result().metadata
    )


def test_a_ledger_of_version_0_3_opens(start_calls, tmp_path):
    answer = '{"success":true,"output":7,"metadata":{"retryable":false,"dispatched":true,"stored":true,"callId":"old"}}'
    entry = f'{{"digest":"291f6dbabab63305902f485b107cf95ca1feb04bf4800fa26fafe2901c0c3865","state":"done","owner":"","answer":{answer},"call":null,"at":0,"approved":""}}'
    with sqlite3.connect(tmp_path / "calls.db") as database:
        database.execute("CREATE TABLE ledger (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        database.executemany(
            "INSERT INTO ledger VALUES (?, ?)", [("call:old", entry.encode()), ("turn:1", b"gone")]
        )
    database.close()
    host = start_calls(directory=tmp_path)
    assert host.call("x/do", {"b": 1, "a": 2}, id="old").output == 7
    lost = host.call("x/do", run={"turn": "1"})  # its level is not on the scale any more
    assert (lost.code, lost.metadata["retryable"]) == ("EXEC_ACTION_NOT_DISPATCHED", False)


def test_a_new_file_opens_for_many_at_once(tmp_path):
    async def together(file):
        tables = [FileTable(file) for _ in range(4)]
        rows = await asyncio.gather(*(table.swap("key", None, b"value") for table in tables))
        await asyncio.gather(*(table.close() for table in tables))
        return sum(map(bool, rows))

    assert [asyncio.run(together(tmp_path / f"{number}.db")) for number in range(20)] == [1] * 20
