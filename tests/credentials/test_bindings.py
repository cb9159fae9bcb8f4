"""Stamps, exclusiveness, aliases, and a credential's own scope and budget."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.brokers import Broker, policy_for
from tests.support.client import fetch
from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import Reply, Upstream

OWN = "an-account-of-its-own-0123"
BEARER = {"Authorization": "Bearer scrydon_secret_key"}
FORM = BEARER | {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = BEARER | {"Content-Type": "multipart/form-data; boundary=b"}


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


def part(name, value):
    return f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n--b--\r\n'.encode()


def policy_with(port, others=(), **settings):
    credential = {"from": {"env": "KEY"}, "hosts": ["api.test"], **settings}
    allow = [f"api.test:{port}", f"other.test:{port}"]
    return policy_for(allow=allow, credentials={"key": credential, **dict(others)})


@pytest.mark.parametrize(
    ("settings", "header", "value"),
    [
        ({"stamp": True}, "authorization", f"Bearer {KEY}"),
        ({"stamp": True, "auth": ["query:k", "header:X-Api-Key", "bearer"]}, "x-api-key", KEY),
        ({"stamp": True, "user": "x-access-token"}, "authorization", basic(f"x-access-token:{KEY}")),
        ({"stamp": True, "auth": ["basic"]}, "authorization", basic(f"{KEY}:")),
        ({"stamp": "Token token={secret}", "auth": ["header:authorization"]}, "authorization", f"Token token={KEY}"),
    ],
    ids=range(5),
)  # fmt: skip
def test_a_stamp(start, upstream, api, settings, header, value):
    broker = start(policy_with(upstream.port, paths=["/a/**"], **settings))
    fetch(broker, api, path="/a")
    fetch(broker, api, path="/a", headers={header: "its own"})
    fetch(broker, api, path="/b")
    fetch(broker, api, path="/a/../b")
    fetch(broker, f"other.test:{upstream.port}", path="/a")
    assert [seen.headers.get(header) for seen in upstream.seen] == [value, "its own", None, None, None]
    assert (broker.records()[0]["stamped"], broker.records()[0]["credentials"]) == (["key"], ["key"])


def test_what_is_not_stamped(start, upstream, api):
    unset = {"unset": {"from": {"env": "UNSET"}, "hosts": ["other.test"], "optional": True, "stamp": True}}
    broker = start(policy_with(upstream.port, unset, stamp=True, auth=["bearer", "query:k"]))
    fetch(broker, api, path="/?k=scrydon_secret_key")
    fetch(broker, f"other.test:{upstream.port}")
    assert [(seen.target, "authorization" in seen.headers) for seen in upstream.seen] == [
        (f"/?k={KEY}", False),
        ("/", False),
    ]


@pytest.fixture(scope="module")
def exclusive(tmp_path_factory):
    upstream = Upstream()
    auth = ["bearer", "basic", "header:x-shop", "query:k", "body"]
    policy = policy_with(
        upstream.port, exclusive=True, auth=auth, user="AC" + "0" * 32, methods=["GET", "POST", "PUT"]
    )
    broker = Broker(tmp_path_factory.mktemp("exclusive"), policy)
    yield broker, upstream
    broker.stop()
    upstream.close()


REFUSED = {
    "bearer": {"headers": {"Authorization": "Bearer x"}},
    "second header": {"headers": [*BEARER.items(), ("Authorization", f"Bearer {OWN}")]},
    "basic": {"headers": {"Authorization": basic("me:pw")}},
    "basic user": {"headers": {"Authorization": basic(f"{OWN}:scrydon_secret_key")}},
    "basic password": {"headers": {"Authorization": basic(f"scrydon_secret_key:{OWN}")}},
    "aws": {"headers": {"Authorization": "AWS4-HMAC-SHA256 Credential=AKID/20200101/r/s3/aws4_request"}},
    "its header": {"headers": {"X-Shop": "x"}},
    "beside the placeholder": {"headers": {"X-Shop": f"{OWN}, scrydon_secret_key"}},
    "usual header": {"headers": BEARER | {"X_Api_Key": OWN}},
    "a vendor's header": {"headers": BEARER | {"Circle-Token": OWN}},
    "cookie": {"headers": BEARER | {"Cookie": "s=1"}},
    "subprotocol": {"headers": {"Sec-WebSocket-Protocol": f"realtime, insecure-api-key.{OWN}"}},
    "its parameter": {"path": "/?%6b=x"},
    "usual parameter": {"path": f"/?a=1&Access_Token={OWN}", "headers": BEARER},
    "presigned": {"path": "/?X-Amz-Credential=AKID%2F20200101"},
    "outside its methods": {"method": "DELETE", "headers": {"Authorization": "Bearer x"}},
    "form": {"method": "POST", "headers": FORM, "body": f"%74oken={OWN}&text=hi".encode()},
    "late in a form": {"method": "POST", "headers": FORM, "body": [b"text=" + b"hi+" * 9000 + b"&to", f"ken={OWN}".encode()]},
    "multipart": {"method": "POST", "headers": MULTIPART, "body": part("token", OWN)},
    "trailer": {"method": "POST", "headers": BEARER, "body": [b"x"], "trailers": {"X-Api-Key": OWN}},
    "anonymous data": {"method": "POST", "body": json.dumps({"login": OWN}).encode()},
}  # fmt: skip
PASSED = {
    "anonymous read": {},
    "bearer": {"headers": BEARER},
    "short user": {"headers": {"Authorization": basic("x-access-token:scrydon_secret_key")}},
    "its user": {"headers": {"Authorization": basic(f"AC{'0' * 32}:scrydon_secret_key")}},
    "address as user": {"headers": {"Authorization": basic("somebody@example.com:scrydon_secret_key")}},
    "ordinary names": {"path": f"/?key=name&page_token={OWN}&k=scrydon_secret_key", "headers": {"Idempotency-Key": OWN}},
    "form": {"method": "POST", "headers": FORM, "body": f"token=scrydon_secret_key&text=token%3D{OWN}".encode()},
    "multipart": {"method": "POST", "headers": MULTIPART, "body": part("file", OWN)},
    "a file": {"method": "PUT", "headers": BEARER, "body": f"url = '/?a=1&token={OWN}'".encode()},
}  # fmt: skip


@pytest.mark.parametrize("case", REFUSED)
def test_exclusive_refuses(exclusive, case):
    broker, upstream = exclusive
    upstream.reset()
    assert fetch(broker, f"api.test:{upstream.port}", **REFUSED[case]).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert not upstream.seen and "is exclusive" in broker.records()[-1]["planeReason"]
    assert OWN not in broker.audit_file.read_text()
    if "scrydon" not in str(REFUSED[case]) and "basic" not in case:
        assert fetch(broker, f"other.test:{upstream.port}", **REFUSED[case]).status == 200


@pytest.mark.parametrize("case", PASSED)
def test_exclusive_passes_and_sets_no_cookie(exclusive, case):
    broker, upstream = exclusive
    upstream.reply = Reply(headers={"Set-Cookie": "s=1"})
    answer = fetch(broker, f"api.test:{upstream.port}", **PASSED[case])
    assert (answer.status, "set-cookie" in answer.headers) == (200, False)


def test_an_alias_is_a_placeholder_everywhere(start, upstream, api):
    other = {"other": {"from": {"env": "AWKWARD"}, "hosts": ["api.test"], "alias": "ghp_{36}"}}
    auth = ["bearer", "basic", "query:k", "body"]
    broker = start(policy_with(upstream.port, other, alias="ghp_{36}", auth=auth))
    alias, second = (broker.client_environment()[name] for name in ("KEY", "AWKWARD"))
    assert re.fullmatch(r"ghp_[A-Za-z0-9]{36}", alias) and alias != second
    upstream.reply = Reply(alias.encode())
    body = [b"." * 20_000 + alias[:20].encode(), alias[20:].encode()]
    assert (
        fetch(broker, api, "POST", f"/?k={alias}", {"Authorization": basic(f"me:{alias}")}, body).body
        == alias.encode()
    )
    fetch(broker, api, headers={"Authorization": f"token {second}"})
    fetch(broker, api, headers=BEARER)
    first = upstream.seen[0]
    assert (first.target, first.body[20_000:]) == (f"/?k={KEY}", KEY.encode())
    assert [seen.headers["authorization"] for seen in upstream.seen] == [
        basic(f"me:{KEY}"),
        f"token {AWKWARD}",
        f"Bearer {KEY}",
    ]
    for authority, headers in (
        (api, {"X-Note": alias}),
        (f"other.test:{upstream.port}", {"Authorization": f"Bearer {alias}"}),
    ):
        assert fetch(broker, authority, headers=headers).code == "CREDENTIAL_PLACEMENT_DENIED"


def test_an_alias_with_a_colon_is_whole_in_basic(start, upstream, api):
    broker = start(policy_with(upstream.port, alias="{8}:AA{24}", auth=["basic"]))
    alias = broker.client_environment()["KEY"]
    pairs = (alias, f"{alias}:", f"me:{alias}", f"me:x:{alias}")
    codes = [fetch(broker, api, headers={"Authorization": basic(pair)}).code for pair in pairs]
    assert codes == [None, None, None, "CREDENTIAL_PLACEMENT_DENIED"]
    assert [seen.headers["authorization"] for seen in upstream.seen] == [
        basic(pair.replace(alias, KEY)) for pair in pairs[:3]
    ]


def test_methods_paths_and_an_exact_budget(start, upstream, api):
    broker = start(
        policy_with(upstream.port, methods=["GET"], paths=["/repos/me/**"], limits={"requests": 7})
    )
    for method, path in (
        ("POST", "/repos/me"),
        ("GET", "/repos/you"),
        ("GET", "/repos/me/%2e%2e/you"),
        ("GET", "/repos/me%2Fx"),
    ):
        assert fetch(broker, api, method, path, BEARER).code == "CREDENTIAL_PLACEMENT_DENIED"
    assert not upstream.seen
    with ThreadPoolExecutor(10) as pool:
        codes = list(pool.map(lambda _: fetch(broker, api, "HEAD", "/repos/me/x", BEARER).code, range(30)))
    assert (codes.count(None), codes.count("EGRESS_BUDGET_EXHAUSTED"), len(upstream.seen)) == (7, 23, 7)
    assert broker.metric('budget_remaining{rule="credential key"}') == 0
    assert fetch(broker, api, "POST", "/repos/you").status == 200


def test_exclusive_knows_its_own_stamp(start, upstream, api):
    stamp = "A-long-scheme-name-of-a-vendor {secret}"
    broker = start(policy_with(upstream.port, auth=["header:authorization"], stamp=stamp, exclusive=True))
    assert fetch(broker, api).status == 200
    assert upstream.seen[0].headers["authorization"] == stamp.format(secret=KEY)
