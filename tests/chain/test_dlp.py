"""Each encoding, place and opt-in detector once through a real socket. tests/scan has the breadth."""

from tests.scan.test_personal import CASES
from tests.support.brokers import policy_for
from tests.support.client import fetch
from tests.support.encodings import ENCODINGS, IN_BODY, IN_HEAD
from tests.support.tokens import TOKEN

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def test_every_encoding_and_place(start, upstream):
    broker = start(policy_for(allow=[f"*.test:{upstream.port}", f"*.localhost:{upstream.port}"]))
    requests = [{"body": encode(TOKEN.encode())} for encode in ENCODINGS.values()]
    requests += [put(TOKEN.encode().hex().encode()) for put in (IN_BODY | IN_HEAD).values()]
    for request in requests:
        # Names below localhost cause no DNS query, even if the guard fails.
        host = request.pop("host", "api.test").replace("cdn.test", "localhost")
        assert fetch(broker, f"{host}:{upstream.port}", "POST", **request).code == "DLP_BLOCKED", request
    assert upstream.connections == 0


def test_every_opt_in_detector(start, upstream, api):
    broker = start(policy_for(upstream.port, dlp={"detect": ["pii", "jwt"]}))
    for name, real, _ in CASES:
        assert fetch(broker, api, "POST", body=real[0].encode()).code == "DLP_BLOCKED", name
        assert name in [finding["detector"] for finding in broker.records()[-1]["findings"]]
    assert upstream.connections == 0
    assert fetch(broker, api, "POST", body=b"order 4111111111111112").status == 200


def test_a_form_is_read_as_one_whatever_its_other_headers(start, upstream, api):
    broker = start(policy_for(upstream.port, dlp={"detect": ["credit_card"]}))
    for extra in ({}, {"Content-MD5": "x"}):
        assert (
            fetch(broker, api, "POST", "/", FORM | extra, b"card=4111+1111+1111+1111").code == "DLP_BLOCKED"
        )
