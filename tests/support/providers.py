"""Servers that check credentials as their vendors' documents say. They share no code with the broker or botocore."""

import base64
import hashlib
import hmac
import json
import re
import secrets
import time
from datetime import UTC, datetime
from functools import cache
from urllib.parse import parse_qsl, quote, unquote, unquote_plus

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.support.tokens import AWKWARD, KEY
from tests.support.upstream import Reply


def as_json(value, status=200, **more):
    return Reply(json.dumps(value).encode(), {"Content-Type": "application/json"}, status, **more)


class Issuer:
    """Answers a token request at any path that ends in `token` or `access_tokens`, and is the API elsewhere."""

    def __init__(self):
        self.tokens, self.asked, self.life, self.wait, self.override = {}, [], 3600, 0, None

    def __call__(self, seen):
        if seen.target.endswith(("token", "access_tokens")):
            self.asked.append(seen)
            return self.override or self.mint(seen)
        if self.tokens.get(seen.headers.get("authorization", "").rpartition(" ")[2], 0) < time.time():
            return as_json({"message": "Bad credentials"}, 401)
        return (
            Reply(next(iter(self.tokens)).encode()) if seen.target == "/first" else as_json({"name": "demo"})
        )

    def issue(self, token):
        self.tokens[token] = time.time() + self.life
        return token


class OAuthServer(Issuer):
    """RFC 6749 2.3.1, 4.4 and 5."""

    client = ("my:client", AWKWARD)

    def mint(self, seen):
        form = dict(parse_qsl(seen.body.decode()))
        given = (form.get("client_id"), form.get("client_secret"))
        if basic := seen.headers.get("authorization"):
            pair = base64.b64decode(basic.removeprefix("Basic ")).decode().split(":")
            given = tuple(map(unquote_plus, pair)) if given == (None, None) else None
        if given != self.client:
            return as_json({"error": "invalid_client", "error_description": f"{given} is wrong"}, 401)
        kind = seen.headers["content-type"]
        if (seen.method, form["grant_type"], kind) != (
            "POST",
            "client_credentials",
            "application/x-www-form-urlencoded",
        ):
            return as_json({"error": "unsupported_grant_type"}, 400)
        token = self.issue(secrets.token_urlsafe(30))
        return as_json(
            {"access_token": token, "token_type": "bearer", "expires_in": self.life}, wait=self.wait
        )


@cache
def rsa_key(_name="app"):
    return rsa.generate_private_key(65537, 2048)


def pem_of(key, form=serialization.PrivateFormat.TraditionalOpenSSL):
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


class GitHub(Issuer):
    def mint(self, seen):
        scheme, jwt = seen.headers["authorization"].split()
        header, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in jwt.split("."))
        claims, now = json.loads(claims), time.time()
        try:
            signed = jwt.rpartition(".")[0].encode()
            rsa_key().public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            return as_json({"message": "A JSON web token could not be decoded"}, 401)
        assert (scheme, json.loads(header)["alg"], claims["iss"]) == ("Bearer", "RS256", "Iv1.abc")
        assert claims["iat"] <= now < claims["exp"] <= now + 600 and seen.headers["user-agent"]
        assert (seen.method, seen.target) == ("POST", "/api/v3/app/installations/42/access_tokens")
        expiry = datetime.fromtimestamp(now + self.life, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return as_json({"token": self.issue("ghs_" + secrets.token_hex(18)), "expires_at": expiry}, 201)


def _escape(text, safe=""):
    return quote(text, safe=safe + "-_.~")


class Aws:
    """Signature Version 4, as the IAM User Guide's "Create a signed AWS API request" has it."""

    def __init__(self):
        self.keys, self.objects, self.calls = {"AKIDFIRST": (KEY, None)}, {}, []

    def __call__(self, seen):
        found = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w{64})",
            seen.headers.get("authorization", ""),
        )
        if not found or found[1] not in self.keys:
            return Reply(b"<Error><Code>InvalidAccessKeyId</Code></Error>", status=403)
        secret, session = self.keys[found[1]]
        service, names = found[2].split("/")[2], found[3].split(";")
        age = datetime.now(UTC) - datetime.strptime(seen.headers["x-amz-date"], "%Y%m%dT%H%M%S%z")
        unsigned = [
            name for name in seen.headers if name.startswith(("x-amz-", "host")) and name not in names
        ]
        if (
            self.signature(seen, secret, found[2], names) != found[4]
            or (unsigned, seen.headers.get("x-amz-security-token")) != ([], session)
            or abs(age.total_seconds()) > 300
        ):
            return Reply(b"<Error><Code>SignatureDoesNotMatch</Code></Error>", status=403)
        self.calls.append((found[1], service))
        if seen.target == "/echo":
            return Reply([b"signed " + found[4][:30].encode(), 0.2, found[4][30:].encode()])
        return self.s3(seen) if service == "s3" else as_json({"TableNames": []})

    def signature(self, seen, secret, scope, names):
        path, _, query = seen.target.partition("?")
        payload = seen.headers.get("x-amz-content-sha256", "" if "/s3/" in scope else seen.digest.hexdigest())
        assert payload in (seen.digest.hexdigest(), "UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
        pairs = sorted((_escape(name), _escape(value)) for name, value in parse_qsl(query, True))
        canonical = [
            seen.method,
            _escape(unquote(path) if "/s3/" in scope else path, "/"),
            "&".join(map("=".join, pairs)),
            "".join(f"{name}:{' '.join(seen.headers[name].split())}\n" for name in names),
            ";".join(names),
            payload,
        ]
        digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        key = f"AWS4{secret}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{seen.headers['x-amz-date']}\n{scope}\n{digest}"):
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex()

    def s3(self, seen):
        path, body = unquote(seen.target.partition("?")[0]), bytes(seen.body)
        if seen.method == "PUT":
            content = b"" if "aws-chunked" in seen.headers.get("content-encoding", "") else body
            while content is not body and (size := int(body.partition(b"\r\n")[0], 16)):
                rest = body.partition(b"\r\n")[2]
                content, body = content + rest[:size], rest[size + 2 :]
            self.objects[path] = content
            return Reply(b"", {"ETag": '"1"'})
        return Reply(self.objects.get(path, b"<ListBucketResult/>"))
