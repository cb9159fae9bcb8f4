"""Refuses a request that two parsers could read differently, whichever host or addon made it."""

import re

from mitmproxy import http

from broker.chain import Code, Denial, review_of
from broker.chain.messages import MAX_HEAD_BYTES, Fields, is_length, is_token, measure, trailers_of

_PATH = re.compile(rb"/[^\x00-\x20\x7f#]*")
_USUAL_METHODS = frozenset({b"GET", b"POST", b"PUT", b"HEAD"})


def _is_method(text: bytes) -> bool:
    return is_token(text) and text == text.upper() and text != b"CONNECT"


def _check(fields: Fields, extra: int = 0) -> None:
    size, well_formed = measure(fields)
    if size + extra > MAX_HEAD_BYTES:
        raise Denial(Code.REQUEST_TOO_LARGE, f"the head or trailers are larger than {MAX_HEAD_BYTES} bytes")
    if not well_formed:
        raise Denial(Code.EGRESS_PROTOCOL_INVALID, "a header has a malformed name or a control character")


class WellFormed:
    name = "well_formed"

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        data, values = flow.request.data, review_of(flow).request_values
        fields = data.headers.fields
        _check(fields, len(data.path))
        if data.method not in _USUAL_METHODS and not _is_method(data.method):
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the method is malformed, or CONNECT inside a tunnel")
        if data.http_version not in (b"HTTP/1.1", b"HTTP/2.0", b"HTTP/1.0"):
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the version is not HTTP/1.0, 1.1 or 2")
        if len(values) < len(fields) and len(data.headers.get_all("host")) > 1:
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the request has more than one Host header")
        if b"host" not in values and data.http_version == b"HTTP/1.1":
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the request has no Host header")
        if b"content-length" in values and not is_length(values[b"content-length"]):
            raise Denial(Code.EGRESS_PROTOCOL_INVALID, "Content-Length is not one number")
        if b"transfer-encoding" in values:
            if values[b"transfer-encoding"].lower() != b"chunked":
                raise Denial(Code.EGRESS_PROTOCOL_INVALID, "the only transfer coding accepted is chunked")
            if data.http_version == b"HTTP/1.0":  # RFC 9112 6.1
                raise Denial(Code.EGRESS_PROTOCOL_INVALID, "HTTP/1.0 has no transfer codings")
        if not _PATH.fullmatch(data.path) and (data.method, data.path) != (b"OPTIONS", b"*"):
            raise Denial(
                Code.DESTINATION_DENIED, "the request target is not a path, or has a space or fragment"
            )

    def requesttrailers(self, flow: http.HTTPFlow) -> None:
        _check(trailers_of(flow.request).fields)
