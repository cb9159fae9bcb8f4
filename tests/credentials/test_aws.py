"""Signature Version 4, with real boto3."""

import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.brokers import eventually, policy_for
from tests.support.client import fetch
from tests.support.providers import Aws
from tests.support.tokens import KEY, TOKEN

SESSION = "session/" + KEY[::-1] + "=="


def signed(region="eu-west-1", service="s3", **more):
    scope = f"scrydon_secret_aws/20200101/{region}/{service}/aws4_request"
    return {"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0", **more}


@pytest.fixture
def server(upstream):
    upstream.reply = Aws()
    return upstream.reply


@pytest.fixture
def aws(start, upstream, server, tmp_path):
    def aws(environment=(), others=(), **settings):
        credential = {"from": {"env": "KEY"}, "hosts": ["api.test"], "aws": {}, **settings}
        policy = policy_for(upstream.port, credentials={"aws": credential, **dict(others)})
        return start(
            policy, directory=tmp_path, environment={"AWS_ACCESS_KEY_ID": "AKIDFIRST", **dict(environment)}
        )

    return aws


@pytest.mark.parametrize("session", [None, SESSION])
@pytest.mark.slow
def test_boto3(aws, server, upstream, api, tmp_path, session):
    server.keys["AKIDFIRST"] = (KEY, session)
    broker = aws(
        {"AWS_SESSION_TOKEN": session or ""}, exclusive=True, **({"alias": "AKIA{16}"} if session else {})
    )
    (tmp_path / "upload").write_bytes(content := random.Random(1).randbytes(3_000_000))
    script = f"""
import boto3, botocore.config, requests
def client(name, **more):
    config = botocore.config.Config(signature_version="s3v4" if name == "s3" else None, **more)
    return boto3.client(name, "eu-west-1", endpoint_url="https://{api}", config=config)
s3, name = client("s3"), "a b+c/../é~(1).bin"
s3.upload_file("upload", "bucket", name, {{"Metadata": {{"note": "two  spaces"}}}})
assert s3.get_object(Bucket="bucket", Key=name)["Body"].read() == open("upload", "rb").read()
hashing = client("s3", s3={{"payload_signing_enabled": True}}, request_checksum_calculation="when_required")
hashing.put_object(Bucket="bucket", Key="small", Body=b"small")
s3.list_objects_v2(Bucket="bucket", Prefix="a b/é+=&")
url = s3.generate_presigned_url("get_object", {{"Bucket": "bucket", "Key": "small", "ResponseContentType": "a/b"}})
assert requests.get(url).content == b"small"
client("dynamodb").list_tables()
client("lambda").get_function(FunctionName="arn:aws:lambda:eu-west-1:123456789012:function:f")
"""
    environment = broker.client_environment(AWS_EC2_METADATA_DISABLED="true", HOME=str(tmp_path))
    assert KEY not in str(environment)
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stderr, broker.records()[-1])
    assert server.objects == {"/bucket/a b+c/../é~(1).bin": content, "/bucket/small": b"small"}
    assert [service for _, service in server.calls] == [*["s3"] * 5, "dynamodb", "lambda"]
    assert "scrydon" not in str([(seen.target, seen.headers) for seen in upstream.seen])
    assert {tuple(record["credentials"]) for record in broker.records()} == {("aws",)}


def test_what_cannot_be_signed_is_not_sent(aws, upstream, api):
    broker = aws(aws={"services": ["s3"], "regions": ["eu-west-1"]})
    refused = [
        (signed(service="iam"), "do not list iam"),
        (signed(region="us-east-1"), "do not list us-east-1"),
        (signed(region="a b"), "its scope"),
        (signed(**{"x-amz-content-sha256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}), "each chunk"),
        (signed(**{"x-amz-meta-a": b"\xff"}), "not UTF-8"),
        ({"Authorization": "Bearer scrydon_secret_aws"}, "its auth is [sigv4]"),
    ]
    for number, (headers, words) in enumerate(refused, 1):
        assert fetch(broker, api, "PUT", headers=headers, body=b"x").code == "CREDENTIAL_PLACEMENT_DENIED"
        assert words in broker.record(number)["planeReason"]
    assert fetch(broker, api, "PUT", headers=signed(), body=TOKEN.encode()).code == "DLP_BLOCKED"
    assert not upstream.seen


def test_the_signature_covers_the_body_as_it_leaves(aws, server, api):
    other = {"other": {"from": {"env": "AWKWARD"}, "hosts": ["api.test"], "auth": ["body"]}}
    headers = signed(**{"x-amz-content-sha256": "0" * 64})
    assert fetch(aws(others=other), api, "PUT", "/a", headers, b"scrydon_secret_other").status == 200
    assert server.objects["/a"].startswith(b"a+b/")


def test_the_signature_does_not_come_back(aws, upstream, api):
    answer = fetch(aws(), api, path="/echo", headers=signed())
    assert not answer.complete or answer.code == "RESPONSE_SECRET_BLOCKED"
    assert upstream.seen[0].headers["authorization"][-64:-56].encode() not in answer.body


def test_a_stamp_signs_for_a_client_that_cannot(aws, server, api):
    broker = aws(aws={"services": ["s3"], "regions": ["auto"]}, stamp=True)
    assert fetch(broker, api, "PUT", "/b/k?x=a%2fb", body=b"content").status == 200
    assert server.objects == {"/b/k": b"content"}


def test_an_s3_path_is_signed_as_s3_spells_it_and_leaves_as_it_came(aws, server, upstream, api):
    path = "/b/day=1/a(1),%7e%c3%a9"
    assert fetch(aws(), api, "PUT", path, signed(), b"content").status == 200
    assert (upstream.seen[0].target, server.objects) == (path, {"/b/day=1/a(1),~é": b"content"})


def test_temporary_keys_are_fetched_again_before_they_expire(aws, server, api, tmp_path):
    def offer(key_id, secret, seconds):
        server.keys[key_id] = (secret, SESSION + key_id)
        keys = {
            "Version": 1,
            "AccessKeyId": key_id,
            "SecretAccessKey": secret,
            "SessionToken": SESSION + key_id,
        }
        expiry = datetime.now(UTC) + timedelta(seconds=seconds)
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": expiry.isoformat()}, indent=2))

    offer("ASIAONE", KEY, 6)
    broker = aws(**{"from": {"command": ["cat", "keys"]}})
    offer("ASIATWO", "the second secret key", 3600)
    eventually(lambda: fetch(broker, api, headers=signed()).status != 200 or server.calls[-1][0] == "ASIATWO")
    assert {record["status"] for record in broker.records()} == {200}
    for secret in (KEY, SESSION + "ASIAONE", "the second secret key"):
        assert fetch(broker, api, "POST", body=secret.encode()).code == "DLP_BLOCKED"
