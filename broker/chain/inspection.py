"""Feeds one direction of a body to the addons' inspectors, decoded once for all of them.

`cleared` counts the bytes, as sent, that every inspector has passed. A host forwards no more.
The methods are generators that yield every few milliseconds, so that a host can serve other
requests during a long scan.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from broker.codes import Code, Denial
from broker.scan.codings import Decoder, decoder_for, is_prompt
from broker.scan.findings import DecodeError
from broker.scan.grpc import GrpcMessages, MessageTooLarge, framing_of, message_encoding

type Work = Iterator[object]  # None to let others have a turn, or a future to wait for

_SLICE = 512 * 1024
_TURN_SECONDS = 0.002
_TEXT = bytes([*range(0x20, 0x7F), *range(0x80, 0xFF)])


class Inspector(Protocol):
    """Judges a body, or each message of a stream in turn. Either method may raise `Denial`."""

    def feed(self, data: bytes) -> int:
        """Takes the next bytes, and returns how many more of those fed so far are cleared."""

    def finish(self) -> None:
        """Ends the body or message, which clears the rest. Another message may follow."""


class SlowInspector:
    """For a request, when one piece can take long. Its methods are generators that yield now and then."""

    def feeding(self, data: bytes) -> Work:
        raise NotImplementedError

    def finishing(self) -> Work:
        raise NotImplementedError


class Post:
    """An inspector in its place in the chain. A `wire` one sees encoded bytes, and holds none back."""

    __slots__ = ("cleared", "inspector", "slow", "stage", "wire")

    def __init__(self, stage: str, inspector: Inspector | SlowInspector, wire: bool) -> None:
        self.stage = stage
        self.slow = inspector if isinstance(inspector, SlowInspector) else None
        self.inspector: Inspector = inspector  # type: ignore[assignment]
        self.wire = wire
        self.cleared = 0


class Inspection:
    _checkpoints: deque[tuple[int, int]]  # (bytes as sent, bytes that those had decoded to)

    def __init__(self, values: dict[bytes, bytes], *, outbound: bool) -> None:
        self.posts: list[Post] = []
        self.encoding = values.get(b"content-encoding", b"")
        self.grpc, has_messages = framing_of(values.get(b"content-type", b""))
        # A gateway that turns gRPC into JSON may pass on the header that names this.
        self._message_encoding = message_encoding(values) if has_messages else b""
        self.framed = self.grpc or self._message_encoding != b""  # it is judged message by message
        self.encoded = self.framed or self.encoding != b""
        self.is_plain = not self.encoding or self.encoding.strip().lower() in (b"", b"identity")
        self._outbound = outbound
        # Limits on the bytes as sent, on what they decode to, and on one gRPC message.
        self.most_sent = self.most_decoded = math.inf
        self.largest_message = 0
        self.limited_by = ""  # the stage that set those
        self.stage = ""  # the one whose inspector is running, or that denied
        self.size = self.cleared = self.decoded = 0
        self._turn_ends = 0.0
        # Carried over, since a loop may read many pieces before it serves another socket.
        self._turn_left = _TURN_SECONDS
        self._decoder: Decoder | None = None
        self._messages: GrpcMessages | None = None
        self._verdict: tuple[str, Denial] | None = None

    @property
    def unfinished_message(self) -> int:
        return self._messages.unfinished if self._messages else 0

    @property
    def held_whole(self) -> bool:
        """Nothing will be cleared before the end."""
        return not (self.is_plain or is_prompt(self.encoding))

    def feed(self, data: bytes) -> Work:
        first = not self.size
        self._count(data)
        try:
            if first and self.encoded:
                self._set_up()
            if self._messages:
                yield from self._feed_messages(self._messages, data)
            elif self._decoder:
                yield from self._feed_encoded(self._decoder, data)
            else:
                yield from self._feed_content(data, self._outbound)
                self.cleared = self._content_cleared()
        except (DecodeError, MessageTooLarge) as error:
            raise self._refusal(error) from None
        self._turn_left = self._turn_ends - time.monotonic()

    def finish(self) -> Work:
        self._turn_ends = time.monotonic() + _TURN_SECONDS
        try:
            if framing := self._messages or self._decoder:
                framing.finish()
        except DecodeError as error:
            raise self._refusal(error) from None
        yield from self._finish_posts()
        self.cleared = self.size

    def message(self, data: bytes) -> Work:
        """Judges one whole WebSocket message."""
        self._count(data)
        yield from self._feed_content(data, False)
        yield from self._finish_posts()
        self._turn_left = self._turn_ends - time.monotonic()

    def _set_up(self) -> None:
        self._decoder = decoder_for(self.encoding)
        self._checkpoints = deque()
        if self.framed:
            if self._decoder:
                raise DecodeError("a stream of messages has no Content-Encoding")
            self._messages = GrpcMessages(self._message_encoding, self.largest_message)

    def _feed_messages(self, messages: GrpcMessages, data: bytes) -> Work:
        for frame, content in messages.feed(data):
            if content is not None:
                yield from self._offer(frame, True, False)
            yield from self._feed_content(frame[5:] if content is None else content, False)
            yield from self._finish_posts()
            self.cleared += len(frame)

    def _feed_encoded(self, decoder: Decoder, data: bytes) -> Work:
        """Bytes as sent are cleared up to a point whose decoded output is cleared.

        Formats have room for plain text that decodes to nothing, such as gzip's file name. So trailing
        text that yields no output is held until the wire inspectors have seen its end.
        """
        yield from self._offer(data, True, self._outbound)
        binary = data.rstrip(_TEXT)
        position, clears = self.size - len(data), not (self._outbound or self.held_whole)
        for part in (binary, data[len(binary) :]):
            if not part:
                continue
            before = self.decoded
            for piece in decoder.feed(part):
                yield from self._feed_content(piece, self._outbound)
            position += len(part)
            if clears and (part is binary or self.decoded > before):
                if self._checkpoints and self._checkpoints[-1][1] == self.decoded:
                    self._checkpoints.pop()
                self._checkpoints.append((position, self.decoded))
        content_cleared = self._content_cleared()
        while self._checkpoints and self._checkpoints[0][1] <= content_cleared:
            self.cleared = self._checkpoints.popleft()[0]

    def _feed_content(self, data: bytes, patient: bool) -> Work:
        self.decoded += len(data)
        if self.decoded > self.most_decoded:
            raise self._too_large(f"decodes to more than {self.most_decoded} bytes")
        for offset in range(0, len(data), _SLICE):
            yield from self._offer(data[offset : offset + _SLICE], False, patient)
        if time.monotonic() > self._turn_ends:
            yield from self._pause()

    def _pause(self) -> Work:
        yield None
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    def _pace(self, steps: Work) -> Work:
        for _ in steps:
            if time.monotonic() > self._turn_ends:
                yield from self._pause()

    def _offer(self, data: bytes, wire: bool, patient: bool) -> Work:
        """`patient` keeps a denial until the end, since an earlier stage may yet have one of its own.
        That way the code does not depend on how the body was cut into pieces."""
        if time.monotonic() > self._turn_ends:
            yield from self._pause()
        for position, post in enumerate(self.posts):
            if post.wire is wire:
                self.stage = post.stage
                try:
                    if post.slow:
                        yield from self._pace(post.slow.feeding(data))
                    else:
                        post.cleared += post.inspector.feed(data)
                except Denial as denial:
                    if not patient:
                        raise
                    self._verdict = post.stage, denial
                    del self.posts[position:]
        self.stage = ""

    def _finish_posts(self) -> Work:
        for post in self.posts:
            self.stage = post.stage
            if post.slow:
                yield from self._pace(post.slow.finishing())
            else:
                post.inspector.finish()
        self.stage = ""
        if self._verdict:
            self.stage, denial = self._verdict
            raise denial

    def _content_cleared(self) -> int:
        least = self.decoded
        for post in self.posts:
            if post.cleared < least and not post.wire:
                least = post.cleared
        return least

    def _count(self, data: bytes) -> None:
        self._turn_ends = time.monotonic() + self._turn_left
        self.size += len(data)
        if self.size > self.most_sent:
            raise self._too_large(f"is larger than {self.most_sent} bytes")

    def _too_large(self, what: str) -> Denial:
        self.stage = self.limited_by
        if self._outbound:
            return Denial(Code.REQUEST_TOO_LARGE, f"the request body {what}")
        return Denial(Code.RESULT_TOO_LARGE, f"the response body {what}")

    def _refusal(self, error: DecodeError | MessageTooLarge) -> Denial:
        if isinstance(error, MessageTooLarge):
            return self._too_large(f"has a message over limits.message_bytes ({self.largest_message})")
        code = Code.REQUEST_INVALID if self._outbound else Code.RESPONSE_SECRET_BLOCKED
        return Denial(code, f"the body cannot be decoded for scanning: {error}")
