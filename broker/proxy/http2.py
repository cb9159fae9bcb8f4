"""HTTP/2 on h2, as far as both sides are alike: flow control, sending and resets.

A stream's window is refilled only while its receiver wants more, which bounds what it can buffer.
The connection's window is always refilled, so that one slow stream does not stall the others.
"""

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings
import hpack
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from broker.chain.messages import MAX_HEAD_BYTES, Fields
from broker.codes import Denial
from broker.proxy.link import Link
from broker.proxy.streams import Receiver

MAX_STREAMS = 128
_STREAM_WINDOW = 2**20
_CONNECTION_WINDOW = 16 * 2**20
_FRAME = 2**17


class _PlainEncoder(hpack.Encoder):
    """Huffman coding in Python costs more than the bytes that it saves."""

    def encode(self, headers: Iterable[Any], huffman: bool = False) -> bytes:
        return super().encode(headers, huffman=False)

    @property
    def header_table_size(self) -> int:
        return self.header_table.maxsize

    @header_table_size.setter
    def header_table_size(self, size: int) -> None:
        # The peer's setting is only an upper bound (RFC 7541 4.2), and hpack would fill all 4 GiB of one.
        if size < self.header_table.maxsize:
            self.header_table.maxsize = size
            self.table_size_changes = [size]


class _Engine(h2.connection.H2Connection):
    def _begin_new_stream(self, stream_id: int, allowed_ids: Any) -> Any:
        # h2 would fail every stream for one wrong Content-Length. The exchange checks lengths itself.
        stream: Any = super()._begin_new_stream(stream_id, allowed_ids)
        stream._initialize_content_length = lambda headers: None
        return stream

    def _receive_frame(self, frame: Any) -> list[h2.events.Event]:
        frame._body_repr = str  # h2 would turn all of each frame into hex, for a log that is off
        return super()._receive_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        # h2 would close at once, but streams up to the last id may still finish (RFC 9113 6.8).
        event = h2.events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


def split_pseudo(headers: Iterable[tuple[bytes, bytes]]) -> tuple[dict[bytes, bytes], Fields]:
    """A repeated or late pseudo-header stays among the fields, where its name is malformed."""
    pseudo: dict[bytes, bytes] = {}
    fields: list[tuple[bytes, bytes]] = []
    for name, value in headers:
        if name[:1] == b":" and not fields and name not in pseudo:
            pseudo[name] = value
        else:
            fields.append((name, value))
    return pseudo, fields


class Http2Stream:
    def __init__(self, connection: "Http2Connection", number: int) -> None:
        self.number = number
        self.receiver: Receiver | None = None
        self.sent_all = self.received_all = self.awaited = False
        self._connection = connection
        self._queue: deque[memoryview] = deque()
        self._ending = False
        self._trailers: Fields | None = None
        self._owed = 0
        self._paused = False

    @property
    def congested(self) -> bool:
        """Whoever is told so hears later when it has passed."""
        congested = bool(self._queue) or self._connection.link.congested
        self.awaited |= congested
        return congested

    @property
    def has_backlog(self) -> bool:
        return bool(self._queue)

    def send_head(self, headers: Fields, data: bytes, end: bool, trailers: Fields | None) -> None:
        bare = end and not data and not trailers
        with contextlib.suppress(h2.exceptions.ProtocolError):  # reset already; that event is on its way
            self._connection.engine.send_headers(self.number, headers, end_stream=bare)
        if bare:
            self._sent_all()
            self._connection.transmit()
        else:
            self.send(data, end, trailers)

    def send(self, data: bytes, end: bool = False, trailers: Fields | None = None) -> None:
        if data:
            self._queue.append(memoryview(data))
        self._ending, self._trailers = end, trailers
        self.flush()
        self._connection.transmit()

    def flush(self) -> None:
        engine, queue = self._connection.engine, self._queue
        try:
            while queue:
                room = min(engine.local_flow_control_window(self.number), engine.max_outbound_frame_size)
                if room <= 0:
                    return
                data = queue.popleft()
                if len(data) > room:
                    queue.appendleft(data[room:])
                last = self._ending and not queue and not self._trailers
                engine.send_data(self.number, data[:room], end_stream=last)
                if last:
                    self._sent_all()
            if self._ending:
                if self._trailers:
                    engine.send_headers(self.number, self._trailers, end_stream=True)
                else:
                    engine.end_stream(self.number)
                self._sent_all()
        except h2.exceptions.ProtocolError:  # reset already; that event is on its way
            queue.clear()

    def _sent_all(self) -> None:
        self._ending, self.sent_all = False, True
        if self.received_all:
            self._connection.forget(self)

    def credit(self, size: int) -> None:
        self._owed += size
        if self._owed >= _STREAM_WINDOW // 4 and not self._paused and not self.received_all:
            with contextlib.suppress(h2.exceptions.ProtocolError, KeyError):
                self._connection.engine.increment_flow_control_window(self._owed, self.number)
            self._owed = 0
            self._connection.transmit()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.credit(0)

    def reset(self, code: ErrorCodes) -> None:
        self.receiver = None
        self._queue.clear()
        if self.number in self._connection.streams:
            with contextlib.suppress(h2.exceptions.ProtocolError):
                self._connection.engine.reset_stream(self.number, code)
            self._connection.forget(self)
            self._connection.transmit()

    def take_over(self) -> Link:
        raise RuntimeError("HTTP/2 has no upgrades")


class Http2Connection:
    def __init__(self, link: Link, *, client_side: bool) -> None:
        self.link = link
        self.streams: dict[int, Http2Stream] = {}
        self._receiving = False
        # h2 would answer one bad header by closing every stream, so headers are checked later instead.
        self.engine = _Engine(
            h2.config.H2Configuration(
                client_side, validate_inbound_headers=False, validate_outbound_headers=False
            )
        )
        self.engine.encoder = _PlainEncoder()
        self.engine.local_settings = h2.settings.Settings(
            client_side,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_FRAME_SIZE: _FRAME,
                SettingCodes.MAX_HEADER_LIST_SIZE: 4 * MAX_HEAD_BYTES,
            },
        )
        self.engine.max_inbound_frame_size = _FRAME
        self.engine.decoder.max_header_list_size = 4 * MAX_HEAD_BYTES
        self.engine.initiate_connection()
        self._refill()
        self.transmit()

    def on_head(self, event: h2.events.Event) -> None:
        raise NotImplementedError

    def on_reset(self, stream: Http2Stream, code: int) -> None:
        raise NotImplementedError

    def on_goaway(self, last_stream: int, code: int) -> None:
        """The peer will start no more streams, and takes no more."""

    def on_broken(self, description: str) -> None:
        raise NotImplementedError

    def forget(self, stream: Http2Stream) -> None:
        self.streams.pop(stream.number, None)

    def transmit(self) -> None:
        if not self._receiving and (data := self.engine.data_to_send()):
            self.link.write(data)

    def say_goodbye(self, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        # h2 has queued a GOAWAY for any error that it found, with the code that fits (RFC 9113 5.4.1).
        if self.engine.state_machine.state is not h2.connection.ConnectionState.CLOSED:
            self.engine.close_connection(code)
        self._receiving = False
        self.transmit()
        self.link.close()

    def fail_all(self, denial: Denial) -> None:
        for stream in list(self.streams.values()):
            self.fail(stream, denial)

    def fail(self, stream: Http2Stream, denial: Denial) -> None:
        receiver, stream.receiver = stream.receiver, None
        self.forget(stream)
        if receiver:
            receiver.on_failure(denial)

    def drained(self) -> None:
        for stream in list(self.streams.values()):
            stream.flush()
            if stream.receiver and stream.awaited and not stream.congested:
                stream.awaited = False
                stream.receiver.on_drained()
        self.transmit()

    def received(self, data: bytes) -> None:
        try:
            events = self.engine.receive_data(data)
        except (h2.exceptions.H2Error, ValueError, IndexError) as error:
            # The error's text may quote the peer.
            self.on_broken(f"HTTP/2 {type(error).__name__}")
            return
        self._receiving = True  # so that all answers to these events leave in one write
        pieces: list[bytes] = []
        unblocked = False
        for position, event in enumerate(events):
            if self.link.closing:
                return
            if isinstance(event, h2.events.DataReceived):
                pieces.append(event.data)
                following = events[position + 1] if position + 1 < len(events) else None
                stream = self.streams.get(event.stream_id)
                if not (
                    isinstance(following, h2.events.DataReceived) and following.stream_id == event.stream_id
                ):
                    if stream and stream.receiver and (joined := b"".join(pieces)):
                        stream.receiver.on_data(joined)
                    pieces.clear()
                if stream:
                    stream.credit(event.flow_controlled_length)
            elif isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
                unblocked = True
            else:
                self._handle(event)
        self._refill()
        self._receiving = False
        if unblocked:
            self.drained()
        self.transmit()

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.TrailersReceived):
            self._end(event.stream_id, list(event.headers))
        elif isinstance(event, h2.events.StreamEnded):
            self._end(event.stream_id, None)
        elif isinstance(event, h2.events.StreamReset):
            if stream := self.streams.get(event.stream_id):
                self.on_reset(stream, event.error_code)
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.on_goaway(event.last_stream_id or 0, event.error_code or 0)
        else:
            self.on_head(event)

    def _end(self, number: int, trailers: Fields | None) -> None:
        stream = self.streams.get(number)
        if stream and not stream.received_all:
            stream.received_all = True
            self.on_end(stream, trailers)

    def on_end(self, stream: Http2Stream, trailers: Fields | None) -> None:
        if stream.sent_all:
            self.forget(stream)
        if stream.receiver:
            stream.receiver.on_end(trailers)

    def _refill(self) -> None:
        missing = _CONNECTION_WINDOW - self.engine.inbound_flow_control_window
        if missing >= _CONNECTION_WINDOW // 2 and not self.link.closing:
            self.engine.increment_flow_control_window(missing)
