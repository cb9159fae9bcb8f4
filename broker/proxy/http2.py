"""HTTP/2 on h2, as far as both sides are alike: flow control, sending and resets.

A stream's window is refilled only while its receiver wants more, which bounds what it can buffer.
The connection's window is always refilled, so that one slow stream does not stall the others.
"""

import contextlib
from collections import deque
from collections.abc import Iterable

import h2.connection
import h2.events
import h2.exceptions
from h2.errors import ErrorCodes

from broker.chain.messages import Fields
from broker.codes import Denial
from broker.proxy.h2_engine import STREAM_WINDOW, Engine
from broker.proxy.link import Link
from broker.proxy.streams import Receiver

_CONNECTION_WINDOW = 16 * 2**20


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
        if self._owed >= STREAM_WINDOW // 4 and not self._paused and not self.received_all:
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
        self.engine = Engine(client_side=client_side)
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
