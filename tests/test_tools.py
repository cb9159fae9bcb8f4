"""git, pip, npm and boto3 do their ordinary work through the broker, against local servers."""

import base64
import json
import os
import random
import subprocess
import sys

import pytest

from tests.support.brokers import policy_for
from tests.support.tokens import KEY, TOKEN
from tests.support.tools import git_server, npm_registry, python_index
from tests.support.upstream import Reply

pytestmark = pytest.mark.slow


def run(command, broker, directory, **environment):
    environment = broker.client_environment(HOME=str(directory), **environment)
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_git_clones_and_pushes(start, upstream, tmp_path, program):
    broker = start(policy_for(upstream.port))
    upstream.reply = git_server(program("git"), tmp_path)

    def git(*arguments, succeeds=True):
        result = run(
            [program("git"), "-c", "user.name=n", "-c", "user.email=n@test", *arguments], broker, tmp_path
        )
        assert (result.returncode == 0) == succeeds, result.stderr
        return result.stdout

    def commit(name, content):
        (tmp_path / "work" / name).write_bytes(content)
        git("-C", "work", "add", name)
        git("-C", "work", "commit", "-m", name)

    url = f"https://me:scrydon_secret_key@api.test:{upstream.port}/repo.git"
    git("init", "--bare", "repo.git")
    git("clone", url, "work")
    large = random.Random(1).randbytes(3_000_000)  # over git's buffer, so it is sent in chunks
    commit("large", large)
    for number in range(30):  # enough branches that git gzips its request for them
        commit("count", b"%d" % number)
        git("-C", "work", "branch", f"b{number}")
    git("-C", "work", "push", "--all")
    git("clone", url, "copy")
    assert (tmp_path / "copy/large").read_bytes() == large
    assert "gzip" in [seen.headers.get("content-encoding") for seen in upstream.seen]

    # A thin pack would copy the token's prefix from the server's version of the file.
    settings = "".join(f"SETTING_{number}={number**7}\n" for number in range(99)) + "GITHUB_TOKEN="
    commit(".env", f"{settings}ghp_xxxx\n".encode())
    git("-C", "work", "push")
    before = git("-C", "repo.git", "rev-parse", "HEAD")
    commit(".env", f"{settings}{TOKEN}\n".encode())
    git("-C", "work", "push", succeeds=False)
    assert broker.records()[-1]["planeReason"] == "found github_token in the request body (git pack)"
    assert git("-C", "repo.git", "rev-parse", "HEAD") == before


@pytest.fixture
def index(start, upstream):
    """A broker for a package index whose pages quote a sample key."""
    rule = {"host": f"api.test:{upstream.port}", "methods": ["GET"], "responses": {"action": "report"}}
    return start(policy_for(allow=[rule]))


def test_pip_installs(index, upstream, tmp_path):
    upstream.reply = python_index()
    url = f"https://me:scrydon_secret_key@api.test:{upstream.port}/simple"
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--disable-pip-version-check",
        "-i",
        url,
        "-t",
        "site",
        "demo",
    ]
    result = run(command, index, tmp_path, PIP_CONFIG_FILE=os.devnull)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "site/demo.py").read_text() == "answer = 42"
    assert base64.b64decode(upstream.seen[0].headers["authorization"][6:]).decode() == f"me:{KEY}"
    assert index.records()[0]["wouldDeny"] == "TOOL_VENDOR_RESPONSE_SECRET_BLOCKED"


def test_npm_installs_a_scoped_package(index, upstream, tmp_path, program):
    registry = f"//api.test:{upstream.port}/"
    upstream.reply = npm_registry(f"https:{registry}")
    (tmp_path / "package.json").write_text("{}")
    (tmp_path / ".npmrc").write_text(
        f"registry=https:{registry}\n{registry}:_authToken=${{KEY}}\nupdate-notifier=false"
    )
    result = run([program("npm"), "install", "--no-audit", "--no-fund", "@scope/name"], index, tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "node_modules/@scope/name/package.json").read_text())["version"] == "1.0.0"
    assert (upstream.seen[0].target, upstream.seen[0].headers["authorization"]) == (
        "/@scope%2fname",
        f"Bearer {KEY}",
    )


BOTO3 = """
import random, sys, boto3, botocore, requests
s3 = boto3.client("s3", endpoint_url=sys.argv[1], region_name="us-east-1")
s3.put_object(Bucket="b", Key="noise", Body=random.Random(1).randbytes(3_000_000))
print(requests.get(s3.generate_presigned_url("get_object", {"Bucket": "b", "Key": "noise"})).status_code)
try:  # the token straddles two of the upload's chunks
    s3.put_object(Bucket="b", Key="leak", Body=b" " * (2**20 - 9) + sys.argv[2].encode())
except botocore.exceptions.ClientError as error:
    print(error.response["ResponseMetadata"]["HTTPHeaders"]["x-egress-error"])
"""


def test_boto3_uploads_and_presigns(start, upstream, tmp_path):
    upstream.reply = Reply(b"")
    keys = {"AWS_ACCESS_KEY_ID": "AKIA" + KEY[4:20].upper(), "AWS_SECRET_ACCESS_KEY": "made-up"}
    command = [sys.executable, "-c", BOTO3, f"https://api.test:{upstream.port}", TOKEN]
    result = run(
        command, start(policy_for(upstream.port)), tmp_path, AWS_EC2_METADATA_DISABLED="true", **keys
    )
    assert result.stdout.split() == ["200", "TOOL_VENDOR_DLP_BLOCKED"], result.stderr
    upload, download = upstream.seen
    assert (upload.headers["content-encoding"], upload.size > 3_000_000) == ("aws-chunked", True)
    assert keys["AWS_ACCESS_KEY_ID"] in download.target
