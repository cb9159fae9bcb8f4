"""Example requests, built up from a plain one."""

import re

from msgspec.structs import replace

from broker.policy.cases import Request, Step
from broker.policy.model import Rule


def request_under(rule: Rule, host: str = "") -> Step:
    host = host or ("any.example" if rule.host.host == "*" else rule.host.host.replace("*", "any"))
    path = re.sub(r"\*+", "x", rule.patterns[0]) if rule.patterns else "/"
    method = min(sorted(rule.methods or ["GET"]), key=lambda name: name != "GET")
    return Step(Request(f"{replace(rule.host, host=host)}{path}", method))


def carrying(text: str, placement: str, step: Step, upload: Step | None = None) -> Step:
    """`upload` is a like request that may have a body."""
    kind, _, name = placement.partition(":")
    request = step.request
    if kind == "body":
        return replace(upload, request=replace(upload.request, body=text)) if upload else step
    if kind == "query":
        return replace(step, request=replace(request, url=f"{request.url}?{name}={text}"))
    if kind == "path":  # an example has an x where its pattern has a wildcard
        url, found = re.subn(r"(?<=\w/)x(?=/|\Z)", text, request.url, count=1)
        return replace(step, request=replace(request, url=url if found else f"{url.rstrip('/')}/{text}"))
    if kind == "sigv4":
        text = f"AWS4-HMAC-SHA256 Credential={text}/20250101/us-east-1/s3/aws4_request"
    value = {"bearer": f"Bearer {text}", "basic": f"Basic <base64:user:{text}>"}.get(kind, text)
    return replace(step, request=replace(request, headers=((name or "authorization", value),)))
