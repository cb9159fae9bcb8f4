"""Users' own addons run inside the chain, and fail closed."""

import gzip

import pytest

from tests.support.brokers import HOSTS, policy_for
from tests.support.client import fetch
from tests.support.tokens import KEY, TOKEN
from tests.support.upstream import Reply

BEARER = {"Authorization": "Bearer scrydon_secret_key"}

# The request's X-Do header holds "hook:statement", which the addon runs in that hook.
ADDON = f"""
import sys
from mitmproxy import http
from broker.chain import Code, Denial, review_of

TOKEN = {TOKEN!r}

class NoShouting:
    def feed(self, data):
        if b"!" in data:
            raise Denial(Code.DLP_BLOCKED, "no shouting")
        return len(data)

    def finish(self):
        pass

class Scripted:
    def run(self, name, flow):
        hook, _, statement = flow.request.headers.get("x-do", "").partition(":")
        if hook == name:
            exec(statement, globals(), dict(flow=flow, request=flow.request, response=flow.response))

    def requestheaders(self, flow): self.run("requestheaders", flow)
    def request(self, flow): self.run("request", flow)
    def responseheaders(self, flow): self.run("responseheaders", flow)
    def response(self, flow): self.run("response", flow)

addons = [Scripted()]
"""

FAILED = "EXECUTION_FAILED"
REFUSED_REQUESTS = {
    "requestheaders:1/0": FAILED,
    "request:1/0": FAILED,
    "request:sys.exit()": FAILED,
    "request:raise Denial('MADE_UP', 'why')": FAILED,
    "request:raise Denial(Code.HEADER_DENIED, 'why')": "HEADER_DENIED",
    "request:flow.kill()": "EGRESS_DENIED",
    "request:flow.intercept()": FAILED,
    "requestheaders:request.stream = bytes": FAILED,
    "requestheaders:request.content": FAILED,
    "requestheaders:review_of(flow).inspect_request(NoShouting())": "DLP_BLOCKED",
    "requestheaders:request.host = 'denied.test'": "EGRESS_DENIED",
    "request:request.host = 'denied.test'": "EGRESS_DENIED",
    "request:request.host = 'other.test'": "CREDENTIAL_PLACEMENT_DENIED",
    "request:request.headers['host'] = 'denied.test'": "DESTINATION_DENIED",
    "request:request.headers['a'] = 'b\\r\\nVia: c'": "EGRESS_PROTOCOL_INVALID",
    "request:request.headers['via'] = 'a'": "HEADER_DENIED",
    "request:request.text = TOKEN": "DLP_BLOCKED",
    "request:request.path = '/' + TOKEN": "DLP_BLOCKED",
}
REFUSED_RESPONSES = [
    "responseheaders:1/0",
    "response:1/0",
    "responseheaders:response.stream = bytes",
    "responseheaders:response.headers['a'] = 'b\\r\\nc: d'",
    "response:response.headers['a'] = 'b\\r\\nc: d'",
]


@pytest.fixture(params=HOSTS)
def do(request, start, upstream, tmp_path):
    (tmp_path / "addon.py").write_text(ADDON)
    policy = policy_for(allow=[f"{name}:{upstream.port}" for name in ("api.test", "other.test")])
    broker = start(policy, "--addon", tmp_path / "addon.py", host=request.param)

    def do(action, body=b"hello!", **headers):
        return fetch(
            broker, f"api.test:{upstream.port}", "POST", "/", BEARER | {"X-Do": action} | headers, body
        )

    do.broker = broker
    return do


def test_failures_deny_and_changes_are_checked_again(do, upstream):
    for action, code in REFUSED_REQUESTS.items():
        assert do(action).code == code, action
        assert upstream.connections == 0, action
    assert "addon.py:Scripted raised ZeroDivisionError" in do.broker.records()[0]["planeReason"]
    assert do("request:request.content", bytes(9 * 2**20)).code == FAILED  # too large to read, not empty
    for action in REFUSED_RESPONSES:
        answer = do(action)
        assert (answer.code in (FAILED, "EGRESS_FAILED"), answer.headers["x-egress-sent"]) == (
            True,
            "true",
        ), action
    assert do("").body == b"ok"


def test_changes_take_effect(do, upstream):
    assert do("request:request.text = request.text.upper() + ' scrydon_' + 'secret_key'").status == 200
    assert upstream.seen[-1].body == f"HELLO! {KEY}".encode()
    assert do("requestheaders:request.headers['a'] = 'b'").status == 200
    assert (upstream.seen[-1].headers["a"], upstream.seen[-1].body) == ("b", b"hello!")
    assert do("response:response.text += ' then'").body == b"ok then"
    answer = do("responseheaders:response.headers['a'] = 'b'; response.headers['content-length'] = '1'")
    assert (answer.headers["a"], answer.body) == ("b", b"ok")
    assert do("responseheaders:flow.response = http.Response.make(201, 'mine')").body == b"mine"


def test_content_is_decoded_whole_and_within_a_bound(do):
    answer, coded = (
        "request:flow.response = http.Response.make(200, request.content)",
        {"Content-Encoding": "gzip"},
    )
    assert do(answer, gzip.compress(b"one ") + gzip.compress(b"two"), **coded).body == b"one two"
    assert do(answer, gzip.compress(bytes(9 * 2**20)), **coded).code == FAILED


def test_an_addon_can_answer_by_itself(do, upstream):
    for hook in ("requestheaders", "request"):
        answer = do(f"{hook}:flow.response = http.Response.make(418, 'tea')")
        assert (answer.status, answer.body, upstream.connections) == (418, b"tea", 0)
        assert do.broker.records()[-1]["answeredBy"] == "addon.py:Scripted"


def test_an_addon_never_sees_a_secret(do, upstream):
    assert (
        do("response:response.text = request.headers['authorization']").body == b"Bearer scrydon_secret_key"
    )
    upstream.reply = Reply([b"slow\n", 0.2, KEY.encode()])
    assert do("response:print(response.text, flush=True)").code == "RESPONSE_SECRET_BLOCKED"


def test_a_traceback_is_masked(do):
    assert do("request:import os; raise ValueError(os.environ['KEY'])").code == FAILED
    assert "ValueError: [bound_secret]" in do.broker.records()[-1]["planeReason"]
    assert "ValueError: [bound_secret]" in do.broker.log


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("async def request(flow): pass", "is async"),
        ("def request(flow): pass\ndef server_connect(data): pass", "never calls 'server_connect'"),
        ("def reqest(flow): pass", "none of the hooks"),
        ("def request(flow)", "SyntaxError"),
        ("def request(flow): pass\ndef running(): 1/0", "ZeroDivisionError"),
    ],
)
def test_an_addon_that_would_not_run_stops_the_start(start, tmp_path, source, words):
    (tmp_path / "addon.py").write_text(source)
    broker = start(policy_for(), "--addon", tmp_path / "addon.py", wait=False)
    assert (broker.process.wait(30), words in broker.log) == (2, True), broker.log


def test_an_addon_that_seeds_random_does_not_repeat_request_ids(start, upstream, api, write):
    addon = write("seeds.py", "import random\n\ndef request(flow):\n    random.seed(1)\n")
    broker = start(policy_for(upstream.port), "--addon", addon)
    assert [fetch(broker, api).status for _ in range(3)] == [200] * 3
    broker.record(3)
    assert len({record["requestId"] for record in broker.records()}) == 3
