"""Ordinary work that proxies like this one have been known to break. More is in test_tools.py."""

import base64
import hashlib
import json
import random

import pytest
import yaml

from broker.policy.load import load_policy
from tests.scan.test_personal import JWT
from tests.support.brokers import policy_for
from tests.support.client import fetch
from tests.support.tokens import KEY, TOKEN, noise
from tests.support.upstream import Reply

BEARER = {"Authorization": "Bearer scrydon_secret_key"}
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def broker(start, upstream):
    upstream.reply = lambda seen: Reply(bytes(seen.body))
    return start(policy_for(upstream.port))


@pytest.mark.slow
def test_the_largest_upload_gets_the_same_credential_and_checks(broker, upstream, api):
    upstream.reply = Reply()
    body = random.Random(1).randbytes(64 * 2**20)
    assert fetch(broker, api, "PUT", "/", BEARER, body).status == 200
    assert (upstream.seen[0].headers["authorization"], upstream.seen[0].body == body) == (
        f"Bearer {KEY}",
        True,
    )
    assert fetch(broker, api, "PUT", "/", BEARER, body[:-40] + TOKEN.encode()).code == "DLP_BLOCKED"


def test_a_noisy_image_as_base64_in_json(broker, api):
    body = json.dumps(
        {"image": "data:image/png;base64," + base64.b64encode(random.Random(1).randbytes(9_000_000)).decode()}
    )
    assert fetch(broker, api, "POST", "/", JSON, body.encode()).body == body.encode()


def test_a_jwt_goes_back_to_its_issuer(broker, api):
    assert (
        fetch(broker, api, "POST", "/", {"Authorization": f"Bearer {JWT}"}, JWT.encode()).body == JWT.encode()
    )


def test_a_presigned_url_in_a_request_or_a_location(broker, upstream, api):
    rng = random.Random(1)
    path = (
        f"/object?X-Amz-Credential=ASIA{noise(rng, 16).upper()}%2F20260101%2Fus-east-1%2Fs3%2Faws4_request"
        f"&X-Amz-Security-Token={noise(rng, 40)}%2B{noise(rng, 300)}%3D&X-Amz-Signature={rng.randbytes(32).hex()}"
    )
    upstream.reply = Reply(b"", {"Location": f"https://{api}{path}"}, 302)
    assert fetch(broker, api, path=path).status == 302


def test_a_lock_file_passes_and_a_token_planted_in_it_does_not(broker, api):
    digests = [hashlib.sha512(b"%d" % number).digest() for number in range(20_000)]
    lines = [
        b'"integrity": "sha512-%b",\n--hash=sha256:%b' % (base64.b64encode(d), d[:32].hex().encode())
        for d in digests
    ]
    assert fetch(broker, api, "POST", body=b"\n".join(lines)).status == 200
    lines.insert(9999, TOKEN.encode())
    assert fetch(broker, api, "POST", body=b"\n".join(lines)).code == "DLP_BLOCKED"


def test_a_secret_in_the_query_is_not_logged(start, upstream, api):
    credentials = {"key": {"from": {"env": "KEY"}, "hosts": ["api.test"], "auth": ["query:key"]}}
    broker = start(policy_for(upstream.port, credentials=credentials))
    fetch(broker, api, path="/v1?key=scrydon_secret_key")
    assert (upstream.seen[0].target, broker.record()["path"]) == (f"/v1?key={KEY}", "/v1")


def test_a_slow_model_has_minutes_to_answer(start, upstream, api):
    broker = start(policy_for(upstream.port, limits={"idle_timeout": "400ms", "connect_timeout": "900ms"}))
    upstream.reply = Reply(wait=1.5)
    assert fetch(broker, api, "POST").body == b"ok"  # only request_timeout applies to the wait
    assert load_policy(broker.policy_file).limits.request_timeout == 600


def test_an_authors_pattern_cannot_stall_other_requests(start, upstream, api):
    broker = start(policy_for(upstream.port, dlp={"patterns": {"slow": "(a|aa)+$"}}))
    assert (
        fetch(broker, api, "POST", body=(b"a" * 40 + b"b") * 200_000 + b"a").code == "DLP_POLICY_UNAVAILABLE"
    )
    assert fetch(broker, api).status == 200


AS_TYPED = """version: 1
include: [rest.yaml]
deny:
  - host: api.test
    paths:
      - /comma,
      - /space\xa0
      - /pas\u200bted
      - /one, /two
      - |
        /block
dlp:
  patterns:
    literal: |
      ORION-\\d{6}
    folded: >
      VEGA-\\d{6}
    cased: (?i)Projekt Ärger|Ωμέγα
    line: "END\\n"
"""


def test_rules_hold_as_people_type_them(start, upstream, api, write, tmp_path):
    write("rest.yaml", f"allow: ['{api}']")
    network = yaml.safe_dump({"network": policy_for()["network"]})
    broker = start(AS_TYPED + network, directory=tmp_path)
    for path in ("/comma", "/space", "/pasted", "/one", "/two", "/block"):
        assert fetch(broker, api, path=path).code == "DESTINATION_DENIED", path
    for text in ("ORION-123456", "VEGA-123456", "projekt ärger", "PROJEKT ÄRGER", "ωΜΈΓΑ", "END\n"):
        assert fetch(broker, api, "POST", body=f"<{text}>".encode()).code == "DLP_BLOCKED", text
    assert fetch(broker, api, "POST", body="<END> projekt örger".encode()).status == 200
    assert len(upstream.seen) == 1
