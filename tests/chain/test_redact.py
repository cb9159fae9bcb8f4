"""`action: redact`, judged by what the upstream receives."""

import base64
import gzip
import json
import random
from urllib.parse import parse_qs

import pytest

from broker.scan.detectors import GROUPS
from broker.scan.redaction import Redactor
from broker.scan.scanner import Scanner
from broker.scan.stream import StreamScanner
from tests.support.brokers import HOSTS, policy_for
from tests.support.client import client, fetch
from tests.support.encodings import tarred
from tests.support.tokens import KEY, TOKEN, all_tokens, private_key

JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
MARK = "REDACTED-github_token"
PEM = private_key(random.Random(1))
token = TOKEN.encode()


@pytest.fixture(params=HOSTS)
def send(request, start, upstream):
    api = f"api.test:{upstream.port}"
    dlp = {
        "detect": ["secrets", "credit_card", "email"],
        "patterns": {"code": r"ORION\S+", "pin": r"pin=(?P<secret>\S+)"},
    }
    broker = start(
        policy_for(allow=[{"host": api, "dlp": {"action": "redact"}}], dlp=dlp), host=request.param
    )

    def send(body, headers=(), path="/"):
        return fetch(broker, api, "POST", path, headers, body).code or upstream.seen[-1]

    send.broker = broker
    return send


def test_findings_are_replaced_and_the_rest_kept(send):
    chat = {"a": f'"{TOKEN}"\n{PEM}', "b": "\\4111 1111 1111 1111\nme@mail.test", "c": "scrydon_secret_key"}
    seen = send(json.dumps(chat).encode(), JSON)
    assert json.loads(seen.body) == {
        "a": f'"{MARK}"\n{PEM.splitlines()[0]}\nREDACTED-private_key\n{PEM.splitlines()[-1]}\n',
        "b": "\\REDACTED-credit_card\nREDACTED-email",
        "c": KEY,
    }
    record = send.broker.records()[-1]
    assert (record["decision"], [finding["redacted"] for finding in record["findings"]]) == (
        "allow",
        [True] * 4,
    )

    seen = send(gzip.compress(b"a " + token, 0), {"Content-Encoding": "gzip"})
    assert (seen.body.decode(), "content-encoding" in seen.headers) == (f"a {MARK}", False)
    seen = send(b"a=1&b=" + token, FORM)
    assert parse_qs(seen.body.decode()) == {"a": ["1"], "b": [MARK]}
    seen = send(b"", {"Cookie": f"a={TOKEN}; b=2"}, f"/?q={TOKEN}&r=2")
    assert (seen.target, seen.headers["cookie"]) == (f"/?q={MARK}&r=2", f"a={MARK}; b=2")
    assert send(b"pin=1234 postgres://app:Xk3!vQ9zLm27@db.test/x").body == (
        b"pin=REDACTED-pin postgres://app:REDACTED-database_urlREDACTED-email/x"
    )
    assert json.loads(send(json.dumps(["renée.d@mail.test"]).encode(), JSON).body) == ["REDACTED-email"]
    filler = b"some text " * 400_000
    assert send([filler, token[:9], token[9:] + b" " + filler]).body == filler + MARK.encode() + b" " + filler


def test_what_cannot_be_replaced_in_place_is_blocked(send, upstream):
    for request in [
        (base64.b64encode(token),),
        (token + b" " + token.hex().encode(),),
        (tarred(token),),
        (b"\n\x28" + token, {"Content-Type": "application/x-protobuf"}),
        (b'{"card": 4111111111111111}', JSON),
        (b'{"a": "ORION-1","b":2}', JSON),
        (json.dumps(PEM).replace("+", "\\u002B").encode(), JSON),
        (b"", {}, f"/{TOKEN}"),
        (b"", {TOKEN: "1"}),
        (b'{"card": 4111111111111111}', FORM),
        (b'{"me@mail.test": 1, "you@mail.test": 2}', JSON),
        (b"k=ABSK" + token[4:] * 2 + b"%2Bthe0rest", FORM),
        (b"m=whsec_" + token[4:] + b"+is+for+staging", FORM),
        (token, {"Content-MD5": "x"}),
        (KEY.encode(),),
        (b"ORION" + KEY.encode(),),
    ]:
        assert send(*request) == "DLP_BLOCKED", request
    assert upstream.connections == 0
    assert send.broker.records()[0]["planeReason"].endswith("body (base64), where it cannot be redacted")


def test_a_conversation_that_quotes_a_test_key_goes_on(start, upstream):
    api = f"api.test:{upstream.port}"
    broker = start(
        policy_for(allow=[{"host": api, "dlp": {"action": "redact"}, "body_placeholders": "text"}])
    )
    history = [json.dumps({"file": PEM}), "it uses scrydon_secret_key"]
    with client(broker, api) as session:
        for turn in range(3):
            history.append(f"turn {turn}")
            assert session.request("POST", "/", JSON, json.dumps(history).encode()).status == 200
    sent = json.loads(upstream.seen[-1].body)
    assert (json.loads(sent[0])["file"].splitlines()[1], sent[1:]) == ("REDACTED-private_key", history[1:])


def test_the_result_is_the_same_at_any_split():
    rng, scanner = random.Random(1), Scanner([], {})
    tokens = [text for _, text in all_tokens(rng)]
    data = json.dumps([f'\\" {text} {"x " * rng.choice([0, 9000])}' for text in tokens]).encode()
    outputs = set()
    for size in (len(data), 70_000, 4097, 13):
        redactor = Redactor(StreamScanner(scanner, GROUPS["secrets"], by_line=False), "json", bool)
        pieces = [redactor.feed(data[at : at + size]) for at in range(0, len(data), size)]
        outputs.add(b"".join(pieces) + redactor.finish())
    (output,) = outputs
    assert ["REDACTED" in text for text in json.loads(output)] == [True] * len(tokens)
    assert scanner.find(output, GROUPS["secrets"]) == []
