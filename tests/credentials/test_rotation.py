"""Sources that change, fail or hang while the broker runs."""

import os
import threading
import time

import pytest

from broker.chain import keyring
from broker.codes import Denial
from broker.credentials import validity, values
from broker.policy.model import Credential, Source
from broker.scan.scanner import Scanner
from tests.support.brokers import eventually, policy_for
from tests.support.client import fetch
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import Reply

BEARER, OTHER = ({"Authorization": f"Bearer scrydon_secret_{name}"} for name in ("key", "other"))
SOURCES = {
    "file": {"from": {"file": "secret"}},
    "command": {"from": {"command": ["cat", "secret"]}, "refresh": "1s"},
}


def policy_with(port, settings, **sections):
    other = {"from": {"env": "AWKWARD"}, "hosts": ["api.test"]}
    return policy_for(
        port, credentials={"key": {"hosts": ["api.test"], **settings}, "other": other}, **sections
    )


def sent(broker, upstream, headers=BEARER):
    """The secret that arrived, or else the code."""
    answer = fetch(broker, f"api.test:{upstream.port}", headers=headers)
    return answer.code or upstream.seen[-1].headers["authorization"].removeprefix("Bearer ")


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_is_followed_through_change_and_failure(start, upstream, api, tmp_path, kind):
    (secret := tmp_path / "secret").write_text(KEY)
    broker = start(policy_with(upstream.port, SOURCES[kind]), directory=tmp_path)
    assert sent(broker, upstream) == KEY
    (tmp_path / "next").write_text("the-second-value\r\n")
    (tmp_path / "next").rename(secret)
    eventually(lambda: sent(broker, upstream) != KEY)
    assert sent(broker, upstream) == "the-second-value"

    secret.unlink()
    eventually(lambda: sent(broker, upstream) == "CONTEXT_INVALID")
    assert (sent(broker, upstream, OTHER), broker.admin("/readyz")[0]) == (AWKWARD, 200)
    assert broker.metric('credential_available{credential="key"}') == 0
    secret.write_text("the-third-value")
    eventually(lambda: sent(broker, upstream) == "the-third-value")
    for earlier in (KEY, "the-second-value"):
        upstream.reply = Reply(earlier.encode())
        assert fetch(broker, api).code == "RESPONSE_SECRET_BLOCKED"
    assert broker.metric('policy_reloads_total{result="ok"}') == 0


def test_an_optional_file_may_come_later(start, upstream, tmp_path):
    broker = start(policy_with(upstream.port, SOURCES["file"] | {"optional": True}), directory=tmp_path)
    assert sent(broker, upstream) == "UNKNOWN_CREDENTIAL_PLACEHOLDER"
    (tmp_path / "secret").write_text(KEY)
    eventually(lambda: sent(broker, upstream) == KEY)


def test_keep_last_policy_keeps_the_last_secret(start, upstream, tmp_path):
    (tmp_path / "secret").write_text(KEY)
    broker = start(policy_with(upstream.port, SOURCES["file"]), "--keep-last-policy", directory=tmp_path)
    (tmp_path / "secret").unlink()
    eventually(lambda: "its last value stays" in broker.log)
    assert sent(broker, upstream) == KEY


def test_a_command_that_hangs_holds_up_no_request_and_no_reload(start, upstream, api, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    broker = start(policy_with(upstream.port, {"from": {"env": "KEY"}}), directory=tmp_path)
    deny = [{"host": "api.test", "paths": ["/new"]}]
    broker.write_policy(policy_with(upstream.port, {"from": {"command": ["cat", "pipe"]}}, deny=deny))
    eventually(lambda: fetch(broker, api, path="/new").code == "DESTINATION_DENIED")
    assert (sent(broker, upstream), sent(broker, upstream, OTHER)) == ("CONTEXT_INVALID", AWKWARD)
    (tmp_path / "pipe").write_text("the-late-value")
    eventually(lambda: sent(broker, upstream) == "the-late-value")


def test_replaced_values_are_searched_for_until_they_cannot_be_valid(monkeypatch, tmp_path):
    ring, now = keyring.Keyring(()), time.time()
    scanner, hour = Scanner(ring.secrets, {}), Credential("a", Source(tmp_path), (), lifetime=3600)
    lasting = Credential("b", Source(tmp_path), ())
    ring.replace(hour, values.token("", "replaced-with-a-lifetime"), values.token("", "the-current-value"))
    ring.replace(lasting, values.token("", "replaced-for-good"), None)
    ring.replace(lasting, values.token("", "minted-for-two-hours", now + 7200), None)
    text = b"replaced-with-a-lifetime the-current-value replaced-for-good minted-for-two-hours"
    for hours, left in ((0.9, 4), (1.1, 3), (2.1, 3), (9, 2)):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
        for credential in (hour, lasting):
            ring.replace(credential, None, None)
        assert len(scanner.find(text, frozenset())) == left

    monkeypatch.setattr(validity, "MAX_VALUES", 1)
    with pytest.raises(Denial, match="`lifetime`"):  # and none is forgotten to make room
        ring.replace(lasting, values.token("", "one-too-many"), None)
    assert len(scanner.find(text, frozenset())) == 2


def test_a_pipe_is_read_once_and_holds_up_no_reload(start, upstream, api, tmp_path):
    os.mkfifo(tmp_path / "secret")
    threading.Thread(target=(tmp_path / "secret").write_text, args=[KEY], daemon=True).start()
    broker = start(policy_with(upstream.port, SOURCES["file"]), "--keep-last-policy", directory=tmp_path)
    broker.write_policy(
        policy_with(upstream.port, SOURCES["file"], deny=[{"host": "api.test", "paths": ["/new"]}])
    )
    eventually(lambda: fetch(broker, api, path="/new").code == "DESTINATION_DENIED")
    assert sent(broker, upstream) == KEY
