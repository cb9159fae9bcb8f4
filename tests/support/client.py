"""Clients that can send what polite ones refuse to, and that report a response cut short."""

import contextlib
import functools
import json
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import h11

from tests.support.upstream import _encode

TIMEOUT = 30


@dataclass
class Answer:
    status: int = 0
    reason: str = ""
    fields: list = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    trailers: list = field(default_factory=list)
    interim: list = field(default_factory=list)
    complete: bool = False
    over: bool = False

    @property
    def headers(self):
        return {name.decode().lower(): value.decode() for name, value in self.fields}

    @property
    def code(self):
        """The denial's code, less its prefix, or None."""
        code = self.headers.get("x-egress-error")
        return code and code.removeprefix("TOOL_VENDOR_")

    def json(self):
        return json.loads(self.body)

    def everything(self):
        return repr(self).encode() + bytes(self.body)


def connect(broker):
    if isinstance(broker.address, str):
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(TIMEOUT)
        sock.connect(broker.address)
        return sock
    sock = socket.create_connection(broker.address, TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


@functools.lru_cache(4)
def _trusting(roots, alpn):
    context = ssl.create_default_context(cadata=roots)
    context.set_alpn_protocols([alpn])
    return context


def tunnel(broker, authority, *, tls=True, sni=None, alpn="http/1.1", extra=""):
    sock = connect(broker)
    sock.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{extra}\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += sock.recv(1) or b"closed\r\n\r\n"
    assert head.startswith(b"HTTP/1.1 200"), head
    if not tls:
        return sock
    context = _trusting(Path(broker.ca).read_text(), alpn)
    name = sni or authority.rpartition(":")[0].rstrip(".")
    return context.wrap_socket(sock, server_hostname=name, suppress_ragged_eofs=False)


def _receive(sock):
    try:
        return sock.recv(2**18)
    except (ConnectionError, ssl.SSLError):
        return None


class Http1:
    def __init__(self, sock, authority="", origin=""):
        """`origin` goes before each path, for requests that are not in a tunnel."""
        self.sock, self._authority, self._origin = sock, authority, origin
        self._unread = b""

    def send(self, method="GET", path="/", headers=(), body=None, trailers=()):
        """`body` is bytes, or a list of chunks."""
        fields = _encode(headers)
        if not any(name.lower() == b"host" for name, _ in fields):
            fields.insert(0, (b"Host", self._authority.encode()))
        if isinstance(body, bytes):
            fields.append((b"Content-Length", b"%d" % len(body)))
        elif body is not None:
            fields.append((b"Transfer-Encoding", b"chunked"))
        lines = [f"{method} {self._origin}{path} HTTP/1.1".encode(), *map(b": ".join, fields), b"\r\n"]
        self.sock.sendall(b"\r\n".join(lines) + (body if isinstance(body, bytes) else b""))
        if not isinstance(body, bytes | None):
            for chunk in body:
                self.sock.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.sock.sendall(b"\r\n".join([b"0", *map(b": ".join, _encode(trailers)), b"\r\n"]))
        return self.expect(method)

    def expect(self, method="GET"):
        self._parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=2**20)
        self._parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        if self._unread:
            self._parser.receive_data(self._unread)
        self._unread = b""
        return Answer()

    def step(self, answer):
        try:
            event = self._parser.next_event()
        except h11.RemoteProtocolError:
            event = None
        if event is h11.NEED_DATA:
            data = _receive(self.sock)
            answer.over = data is None
            self._parser.receive_data(data or b"")
        elif isinstance(event, h11.InformationalResponse):
            answer.interim.append((event.status_code, list(event.headers)))
        elif isinstance(event, h11.Response):
            answer.status, answer.reason = event.status_code, event.reason.decode("latin-1")
            answer.fields = event.headers.raw_items()
        elif isinstance(event, h11.Data):
            answer.body += event.data
        elif isinstance(event, h11.EndOfMessage):
            answer.trailers, answer.complete, answer.over = list(event.headers), True, True
            self._unread = self._parser.trailing_data[0]
        else:
            answer.over = True

    def read(self, answer=None, until=lambda answer: False):
        answer = answer or self.expect()
        while not answer.over and not until(answer):
            self.step(answer)
        return answer

    def request(self, *arguments, **options):
        return self.read(self.send(*arguments, **options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()


class Http2(Http1):
    def __init__(self, sock, authority, scheme="https"):
        self.sock, self._authority, self._scheme = sock, authority, scheme
        self.engine = h2.connection.H2Connection(
            h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        )
        self.engine.initiate_connection()
        self.engine.increment_flow_control_window(2**30)
        self.engine.update_settings({4: 2**20})
        self.answers, self.goaway, self.stalled = {}, None, set()
        self.flush()

    def flush(self):
        self.sock.sendall(self.engine.data_to_send())

    def send(self, method="GET", path="/", headers=(), body=None, trailers=(), end=True):
        fields = [(name.lower(), value) for name, value in _encode(headers)]
        pseudo = {
            b":method": method,
            b":scheme": self._scheme,
            b":authority": self._authority,
            b":path": path,
        }
        pseudo[b":authority"] = dict(fields).get(b"host", self._authority)
        fields = [*pseudo.items(), *(field for field in fields if field[0] != b"host")]
        if isinstance(body, bytes):
            fields.append((b"content-length", b"%d" % len(body)))
        stream = self.stream = self.engine.get_next_available_stream_id()
        answer = self.answers[stream] = Answer()
        self.engine.send_headers(stream, fields, end_stream=end and body is None)
        for chunk in [body] if isinstance(body, bytes) else body or ():
            self.send_data(stream, chunk)
        if end and body is not None and not answer.over:
            if trailers:
                self.engine.send_headers(
                    stream, [(n.lower(), v) for n, v in _encode(trailers)], end_stream=True
                )
            else:
                self.engine.end_stream(stream)
        self.flush()
        return answer

    def send_data(self, stream, data):
        data, answer = memoryview(data), self.answers[stream]
        while data and not answer.over:
            if room := min(
                self.engine.local_flow_control_window(stream), self.engine.max_outbound_frame_size
            ):
                self.engine.send_data(stream, data[:room])
                data = data[room:]
            self.flush()
            if not room:
                self.step(answer)

    def step(self, _answer):
        data = _receive(self.sock)
        if not data:
            for answer in self.answers.values():
                answer.over = True
            return
        for event in self.engine.receive_data(data):
            answer = self.answers.get(getattr(event, "stream_id", 0))
            if isinstance(event, h2.events.InformationalResponseReceived):
                answer.interim.append((int(event.headers[0][1]), event.headers[1:]))
            elif isinstance(event, h2.events.ResponseReceived):
                answer.status, answer.fields = int(event.headers[0][1]), event.headers[1:]
            elif isinstance(event, h2.events.DataReceived):
                answer.body += event.data
                if event.stream_id not in self.stalled:
                    self.engine.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.TrailersReceived):
                answer.trailers = event.headers
            elif isinstance(event, h2.events.StreamEnded):
                answer.complete = answer.over = True
            elif isinstance(event, h2.events.StreamReset) and answer:
                answer.over = True
            elif isinstance(event, h2.events.ConnectionTerminated):
                self.goaway = event.error_code
        if self.goaway is None:
            with contextlib.suppress(OSError):  # what the broker sent before closing is still to be read
                self.flush()


def client(broker, authority, *, http2=False, plain=False, **options):
    if plain:
        return Http1(connect(broker), authority, f"http://{authority}")
    sock = tunnel(broker, authority, alpn="h2" if http2 else "http/1.1", **options)
    return Http2(sock, authority) if http2 else Http1(sock, authority)


def fetch(broker, authority, method="GET", path="/", headers=(), body=None, trailers=(), **options):
    with client(broker, authority, **options) as session:
        return session.request(method, path, headers, body, trailers)
