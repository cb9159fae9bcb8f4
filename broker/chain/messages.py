"""mitmproxy's messages, built quickly, and the rules for header fields that every host shares."""

import os
import random
import time
from collections.abc import Iterable, Sequence

from mitmproxy import connection, http

from broker.scan.codings import decode_within, decoder_for
from broker.scan.grpc import ENCODING_FIELDS
from broker.scan.regions import mask_of

type Fields = Sequence[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 * 1024
READABLE_BYTES = 8 * 2**20  # the largest body that users' addons can read whole
SAFE_METHODS = frozenset({b"GET", b"HEAD", b"OPTIONS"})
# The fields that say where a request goes and how its body is read.
STRUCTURAL = frozenset({b"host", b"content-length", b"content-encoding", b"content-type"})

# Turns a token's characters into a letter, control characters into zero, and all else into a space.
_CLASSES = mask_of({"t": r"!#$%&'*+.^_`|~0-9A-Za-z-", "\0": r"\x00-\x08\x0a-\x1f\x7f"})
_UUID_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
# Not the module's own generator, which an addon may seed, and whose state the ids would give away.
_IDS = random.Random()
os.register_at_fork(after_in_child=_IDS.seed)
# RFC 9110 7.6.1, with the fields that are addressed to a proxy.
_HOP_BY_HOP = set(
    b"connection keep-alive te transfer-encoding upgrade http2-settings "
    b"proxy-connection proxy-authorization proxy-authenticate".split()
)
# Naming these in Connection must not strip them, or the next hop would read the body another way.
_ESSENTIAL = STRUCTURAL.union(ENCODING_FIELDS)


class BodyUnavailable(RuntimeError):
    pass


class _Strict(http.Message):
    """An addon that checks a body must not mistake one that it cannot see for an empty one."""

    @property
    def raw_content(self) -> bytes | None:
        if self.data.content is None:
            raise BodyUnavailable("this body is streamed or too large to read whole; use an inspector")
        return self.data.content

    @raw_content.setter
    def raw_content(self, content: bytes | None) -> None:
        self.data.content = content

    def get_content(self, strict: bool = True) -> bytes | None:
        """mitmproxy's own stops after the first gzip member, and inflates without limit."""
        raw = self.raw_content or b""
        decoder = (
            decoder_for(by_name(self.data.headers.fields).get(b"content-encoding", b"")) if raw else None
        )
        if decoder is None:
            return raw
        content = decode_within(decoder, raw, READABLE_BYTES)
        if content is None:
            raise BodyUnavailable("this body unpacks to too much to read whole; use an inspector")
        return content


class Request(_Strict, http.Request):
    pass


class Response(_Strict, http.Response):
    def __repr__(self) -> str:
        return f"Response({self.status_code})"


# These skip the constructors, whose run-time type checks cost more than all the rest of a request.


def make_headers(fields: Iterable[tuple[bytes, bytes]]) -> http.Headers:
    headers = http.Headers.__new__(http.Headers)
    headers.fields = tuple(fields)
    return headers


def _begin(data: http.MessageData, version: bytes, fields: Fields) -> None:
    data.http_version = version
    data.headers = make_headers(fields)
    data.content = data.trailers = data.timestamp_end = None
    data.timestamp_start = time.time()


def make_request(
    method: bytes, scheme: bytes, authority: bytes, path: bytes, version: bytes, fields: Fields
) -> http.Request:
    """`scheme` and `authority` are those of the request target, if it has them."""
    request = Request.__new__(Request)
    data = request.data = http.RequestData.__new__(http.RequestData)
    _begin(data, version, fields)
    data.method, data.scheme, data.authority, data.path = method, scheme, authority, path
    data.host, data.port = "", 0
    return request


def make_response(status: int, reason: bytes, version: bytes, fields: Fields) -> http.Response:
    response = Response.__new__(Response)
    data = response.data = http.ResponseData.__new__(http.ResponseData)
    _begin(data, version, fields)
    data.status_code, data.reason = status, reason
    return response


def make_flow(client: connection.Client, server: connection.Server, request: http.Request) -> http.HTTPFlow:
    flow = http.HTTPFlow.__new__(http.HTTPFlow)
    bits = f"{_IDS.getrandbits(128):032x}"  # a version 4 UUID, with no system call; an id is no secret
    flow.id = f"{bits[:8]}-{bits[8:12]}-4{bits[13:16]}-{_UUID_VARIANT[bits[16]]}{bits[17:20]}-{bits[20:]}"
    flow.client_conn, flow.server_conn, flow.request = client, server, request
    flow.timestamp_created = request.data.timestamp_start
    flow.live, flow.intercepted, flow.metadata = True, False, {}
    flow._resume_event = flow._backup = flow.is_replay = None
    flow.marked = flow.comment = ""
    return flow


def trailers_of(message: http.Message | None) -> http.Headers:
    """For the hooks that are called only if there are some."""
    assert message and message.data.trailers is not None
    return message.data.trailers


def by_name(fields: Fields) -> dict[bytes, bytes]:
    """Values by lower-case name, with repeats joined as RFC 9110 5.3 joins them."""
    values = {name.lower(): value for name, value in fields}
    if len(values) < len(fields):
        repeats: dict[bytes, list[bytes]] = {}
        for name, value in fields:
            repeats.setdefault(name.lower(), []).append(value)
        return {name: b", ".join(parts) for name, parts in repeats.items()}
    return values


def tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.lower().split(b",")]


def is_token(text: bytes) -> bool:
    return text.translate(_CLASSES).isalpha()


def is_length(value: bytes) -> bool:
    return value.isdigit() and len(value) <= 18


def measure(fields: Fields, reason: bytes = b"") -> tuple[int, bool]:
    """Their size as HTTP/1, and whether they can be written so without turning into other fields."""
    if not fields:
        return len(reason), 0 not in reason.translate(_CLASSES)
    names, values = zip(*fields)  # noqa: B905
    every_name, text = b"".join(names), b"".join(values) + reason
    sound = all(names) and is_token(every_name) and 0 not in text.translate(_CLASSES)
    return len(every_name) + len(text) + 4 * len(names), sound


def well_formed(fields: Fields, reason: bytes = b"") -> bool:
    return measure(fields, reason)[1]


def size_of(fields: Fields) -> int:
    return measure(fields)[0]


def hop_by_hop(values: dict[bytes, bytes]) -> set[bytes]:
    """The lower-case names, among `values`, that belong to one connection."""
    names = _HOP_BY_HOP.intersection(values)
    if values.get(b"connection", b"keep-alive") != b"keep-alive":
        names |= (values.keys() & tokens(values[b"connection"])) - _ESSENTIAL
    return names


def without(fields: Fields, names: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
    return [field for field in fields if field[0].lower() not in names]


def with_length(fields: Fields, length: int) -> list[tuple[bytes, bytes]]:
    return [*without(fields, (b"content-length",)), (b"Content-Length", b"%d" % length)]


def has_body(method: bytes, status: int) -> bool:
    """Whether a response may have one (RFC 9110 6.4.1)."""
    return method != b"HEAD" and status >= 200 and status not in (204, 304)


def method_after_redirect(method: str, status: int) -> str:
    """As the Fetch standard has it."""
    becomes_get = (status == 303 and method != "HEAD") or (status in (301, 302) and method == "POST")
    return "GET" if becomes_get else method
