"""Relays a WebSocket one whole message at a time. Pings, pongs and close reasons are judged too."""

from typing import TYPE_CHECKING

from mitmproxy.websocket import WebSocketData, WebSocketMessage
from wsproto.frame_protocol import CloseReason, Frame, FrameProtocol, Opcode, ParseFailed

from broker.chain.inspection import Work
from broker.codes import Code, Denial
from broker.proxy.lane import Lane, step
from broker.proxy.link import Link

if TYPE_CHECKING:
    from broker.proxy.exchange import Exchange

_CLOSE_CODES = {
    Code.REQUEST_TOO_LARGE: CloseReason.MESSAGE_TOO_BIG,
    Code.RESULT_TOO_LARGE: CloseReason.MESSAGE_TOO_BIG,
    Code.EGRESS_PROTOCOL_INVALID: CloseReason.PROTOCOL_ERROR,
    Code.EGRESS_CANCELLED: CloseReason.GOING_AWAY,
}
_BAD_GATEWAY = (1014).to_bytes(2)


class _Frames(FrameProtocol):
    def _process_close(self, frame: Frame) -> Frame:
        # wsproto refuses 1014, which has joined IANA's registry of close codes (RFC 6455 11.7).
        if not isinstance(frame.payload, bytes) or frame.payload[:2] != _BAD_GATEWAY:
            return super()._process_close(frame)
        stand_in = frame._replace(payload=CloseReason.NORMAL_CLOSURE.to_bytes(2) + frame.payload[2:])
        parsed = super()._process_close(stand_in).payload
        assert isinstance(parsed, tuple)
        return frame._replace(payload=(int.from_bytes(_BAD_GATEWAY), parsed[1]))


class Relay:
    def __init__(self, exchange: "Exchange", client: Link, upstream: Link) -> None:
        exchange.review.flow.websocket = WebSocketData()
        self._client = _Side(exchange, client, is_client=True)
        self._upstream = _Side(exchange, upstream, is_client=False)
        self._client.other, self._upstream.other = self._upstream, self._client

    def start(self) -> None:
        for side in (self._client, self._upstream):
            if not side.link.closing:
                side.link.attach(side)

    def cut(self, code: Code) -> None:
        default = CloseReason.POLICY_VIOLATION if code.status < 500 else CloseReason.INTERNAL_ERROR
        self._client.send_close(self._client.fault or _CLOSE_CODES.get(code, default), code.text)
        self._upstream.send_close(self._upstream.fault or CloseReason.GOING_AWAY, "")

    def close(self) -> None:
        for side in (self._client, self._upstream):
            side.lane.close()
            side.link.close()


class _Side:
    """Handles what one peer sends."""

    other: "_Side"
    fault: CloseReason | None = None  # what was wrong with this peer's frames (RFC 6455 7.4.1)

    def __init__(self, exchange: "Exchange", link: Link, *, is_client: bool) -> None:
        self.link = link
        self.lane = Lane(exchange.fail, self._throttle)
        self.said_close = self._told_close = False
        self._exchange = exchange
        self._is_client = is_client
        self._frames = _Frames(client=not is_client, extensions=[])
        self._message = bytearray()

    def received(self, data: bytes) -> None:
        self.lane.add(self._read(data))

    def ended(self, clean: bool) -> None:
        self.lane.add(step(self._ended))

    def drained(self) -> None:
        self._exchange.progress()
        self.other._throttle()

    def _ended(self) -> None:
        if self.said_close or self.other.said_close:
            self._exchange.conclude(None)
        elif self._is_client:
            raise Denial(Code.EGRESS_CANCELLED, "the client dropped the WebSocket")
        else:
            raise Denial(Code.EGRESS_FAILED, "the upstream dropped the WebSocket")

    def _throttle(self) -> None:
        if not self.link.closing:
            self.link.pause(self.lane.busy or self.other.link.congested)

    def _read(self, data: bytes) -> Work:
        if self.said_close:
            return
        self._exchange.progress()
        self._frames.receive_bytes(data)
        try:
            for frame in self._frames.received_frames():
                yield from self._take(frame)
                if self.said_close:
                    return
        except ParseFailed as error:
            self.fault = error.code
            code = Code.EGRESS_PROTOCOL_INVALID if self._is_client else Code.EGRESS_FAILED
            raise Denial(code, f"bad WebSocket frame (close code {int(error.code)})") from None
        self._throttle()

    def _take(self, frame: Frame) -> Work:
        review = self._exchange.review
        close_code, payload = frame.payload if isinstance(frame.payload, tuple) else (0, frame.payload)
        content = payload.encode() if isinstance(payload, str) else bytes(payload)
        if not frame.opcode.iscontrol():
            self._message += content
            if len(self._message) > review.limits.message_bytes:
                code = Code.REQUEST_TOO_LARGE if self._is_client else Code.RESULT_TOO_LARGE
                raise Denial(code, f"a message is over limits.message_bytes ({review.limits.message_bytes})")
            self._exchange.reserve(self._is_client, 0 if frame.message_finished else len(self._message))
            if not frame.message_finished:
                return
            content, self._message = bytes(self._message), bytearray()
        message = WebSocketMessage(frame.opcode, self._is_client, content)
        yield from self._exchange.chain.message(review, message, self._exchange.gateway.minter.wait_for)
        if not message.dropped:
            self.other.send(message.type, review.outbound_message, close_code)
        if frame.opcode is Opcode.CLOSE:
            self.said_close = True
            if self.other.said_close:
                self._exchange.conclude(None)

    def send(self, opcode: Opcode, content: bytes, close_code: int) -> None:
        if self._is_client:
            self._exchange.review.response_bytes += len(content)
        if opcode is Opcode.CLOSE:
            self.send_close(close_code, content.decode())
        elif opcode.iscontrol():
            self._write((self._frames.ping if opcode is Opcode.PING else self._frames.pong)(content))
        else:
            self._write(self._frames.send_data(content.decode() if opcode is Opcode.TEXT else content))

    def send_close(self, code: int, reason: str) -> None:
        self._write(self._frames.close(code, reason or None))
        self._told_close = True

    def _write(self, frame: bytearray) -> None:
        if not self._told_close:
            self.link.write(bytes(frame))
