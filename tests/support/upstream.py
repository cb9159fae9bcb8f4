"""A scripted upstream that records what it received. It shares no HTTP code with the broker."""

import asyncio
import contextlib
import hashlib
import ssl
import threading
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h11

from broker.proxy.authority import Authority

CA = Authority.fresh()
CUT = object()  # a step that drops the connection, or resets the stream
_KEEP = 80 * 2**20


@dataclass
class Reset(Exception):
    """A step that resets an HTTP/2 stream."""

    code: int


@dataclass
class GoAway(Exception):
    """A step that ends an HTTP/2 connection, and says that no stream was processed."""

    code: int = 0


@dataclass
class Seen:
    method: str
    target: str
    fields: list
    version: str
    connection: int
    body: bytearray = field(default_factory=bytearray)
    size: int = 0
    digest: object = field(default_factory=hashlib.sha256)
    trailers: list = field(default_factory=list)

    @property
    def headers(self):
        return {name.decode().lower(): value.decode() for name, value in self.fields}

    def add(self, data):
        self.size += len(data)
        self.digest.update(data)
        if self.size <= _KEEP:
            self.body += data


@dataclass
class Reply:
    """`body` is bytes, or steps: bytes to send, seconds to sleep, an Event to wait for, or CUT."""

    body: object = b"ok"
    headers: object = ()
    status: int = 200
    reason: bytes = b"OK"
    trailers: object = ()
    interim: object = ()  # (status, headers) pairs
    wait: object = 0  # a step to take before the head
    raw: bool = False  # the steps are the whole HTTP/1 response, and the connection then closes

    def fields(self):
        fields = _encode(self.headers)
        if isinstance(self.body, bytes) and not self.trailers and self.status not in (204, 304):
            fields.append((b"Content-Length", b"%d" % len(self.body)))
        return fields

    def steps(self):
        return [self.body] if isinstance(self.body, bytes) else self.body


def _encode(headers):
    pairs = headers.items() if isinstance(headers, dict) else headers
    return [tuple(part.encode() if isinstance(part, str) else part for part in pair) for pair in pairs]


async def _pause(step):
    if step is CUT:
        raise ConnectionAbortedError
    if isinstance(step, Reset | GoAway):
        raise step
    if isinstance(step, threading.Event):
        for _ in range(6000):
            if not step.is_set():
                await asyncio.sleep(0.005)
    else:
        await asyncio.sleep(step)


class Upstream:
    """Answers with `reply`: a Reply, or a function from what was seen to one."""

    def __init__(
        self, *, tls=True, protocols=("http/1.1",), ca=CA, name=None, address="127.0.0.1", streams=100
    ):
        self.reset()
        self._protocols, self._streams = protocols, streams
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._context = self._tls(ca, name) if tls else None
        self._server = self._call(asyncio.start_server(self._serve, address, 0, backlog=1024))
        self.port = self._server.sockets[0].getsockname()[1]

    def reset(self):
        self.seen, self.connections, self.server_names, self.bytes_sent = [], 0, [], 0
        self.reply = Reply()
        self.read_gate = 0  # a step to take before reading a request's body

    def _tls(self, ca, fixed_name):
        authority = Authority(ca.chain, ca._key)

        def context_for(name):
            context = authority.context(name)
            context.set_alpn_protocols(self._protocols)
            context.sni_callback = on_name
            return context

        def on_name(tls, name, _):
            self.server_names.append(name)
            tls.context = context_for(fixed_name or name or "127.0.0.1")

        return context_for("127.0.0.1")

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def hang_up(self):
        """Closes every open connection."""

        async def hang_up():
            for writer in self._writers:
                writer.transport.abort()
            await asyncio.sleep(0)

        self._call(hang_up())

    def close(self):
        async def close():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.hang_up()
        self._call(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _reply_to(self, seen):
        return self.reply(seen) if callable(self.reply) else self.reply

    async def _serve(self, reader, writer):
        self.connections += 1
        number = self.connections
        self._writers.add(writer)
        try:
            if self._context:
                await writer.start_tls(self._context)
            tls = writer.get_extra_info("ssl_object")
            http2 = self._protocols == ("h2",) or (tls and tls.selected_alpn_protocol() == "h2")
            await (self._http2 if http2 else self._http1)(reader, writer, number)
            writer.close()
        except (OSError, ssl.SSLError, h11.ProtocolError, h2.exceptions.H2Error, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self._writers.discard(writer)

    async def _http1(self, reader, writer, number):
        parser = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20)
        while True:
            event = parser.next_event()
            if event is h11.NEED_DATA:
                parser.receive_data(await reader.read(2**18))
            elif isinstance(event, h11.Request):
                seen = Seen(
                    event.method.decode(), event.target.decode(), event.headers.raw_items(), "1.1", number
                )
                self.seen.append(seen)
                await _pause(self.read_gate)
            elif isinstance(event, h11.Data):
                seen.add(event.data)
            elif isinstance(event, h11.EndOfMessage):
                seen.trailers = list(event.headers)
                reply = self._reply_to(seen)
                await self._reply_http1(parser, writer, seen, reply)
                if reply.raw or parser.our_state is not h11.DONE:
                    return
                parser.start_next_cycle()
            else:
                return

    async def _reply_http1(self, parser, writer, seen, reply):
        await _pause(reply.wait)
        for status, headers in reply.interim:
            writer.write(parser.send(h11.InformationalResponse(status_code=status, headers=_encode(headers))))
        if not reply.raw:
            writer.write(
                parser.send(
                    h11.Response(status_code=reply.status, reason=reply.reason, headers=reply.fields())
                )
            )
        bodiless = not reply.raw and (seen.method == "HEAD" or reply.status in (204, 304))
        for step in () if bodiless else reply.steps():
            if isinstance(step, bytes):
                writer.write(step if reply.raw else parser.send(h11.Data(data=step)))
                self.bytes_sent += len(step)
                await writer.drain()
            else:
                await _pause(step)
        if not reply.raw:
            writer.write(parser.send(h11.EndOfMessage(headers=_encode(reply.trailers))))

    async def _http2(self, reader, writer, number):
        engine = self.engine = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.writer = writer
        engine.local_settings = h2.settings.Settings(False, {3: self._streams})
        engine.initiate_connection()
        writer.write(engine.data_to_send())
        streams, window, tasks = {}, asyncio.Event(), []
        while data := await reader.read(2**18):
            for event in engine.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    pseudo = {name: value.decode() for name, value in event.headers if name[:1] == b":"}
                    fields = [(b"host", pseudo[b":authority"].encode())]
                    fields += [field for field in event.headers if field[0][:1] != b":"]
                    streams[event.stream_id] = Seen(pseudo[b":method"], pseudo[b":path"], fields, "2", number)
                    self.seen.append(streams[event.stream_id])
                elif isinstance(event, h2.events.DataReceived):
                    streams[event.stream_id].add(event.data)
                    engine.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.TrailersReceived):
                    streams[event.stream_id].trailers = list(event.headers)
                elif isinstance(event, h2.events.StreamEnded):
                    seen = streams.pop(event.stream_id)
                    tasks.append(
                        asyncio.create_task(self._reply_http2(engine, writer, event.stream_id, seen, window))
                    )
            window.set()
            writer.write(engine.data_to_send())

    async def _reply_http2(self, engine, writer, stream, seen, window):
        reply = self._reply_to(seen)
        with contextlib.suppress(h2.exceptions.H2Error, OSError):
            try:
                await _pause(reply.wait)
                for status, headers in (*reply.interim, (reply.status, reply.fields())):
                    engine.send_headers(stream, [(b":status", b"%d" % status), *_encode(headers)])
                for step in () if seen.method == "HEAD" or reply.status in (204, 304) else reply.steps():
                    if isinstance(step, bytes):
                        await self._send_http2(engine, writer, stream, memoryview(step), window)
                    else:
                        writer.write(engine.data_to_send())
                        await _pause(step)
                if reply.trailers:
                    engine.send_headers(stream, _encode(reply.trailers), end_stream=True)
                else:
                    engine.end_stream(stream)
            except ConnectionAbortedError:
                engine.reset_stream(stream, 2)
            except Reset as reset:
                engine.reset_stream(stream, reset.code)
            except GoAway as goaway:
                engine.close_connection(goaway.code, last_stream_id=0)
            writer.write(engine.data_to_send())

    async def _send_http2(self, engine, writer, stream, data, window):
        if not data:
            engine.send_data(stream, b"")
        while data:
            room = min(engine.local_flow_control_window(stream), engine.max_outbound_frame_size)
            if room:
                engine.send_data(stream, data[:room])
                self.bytes_sent += len(data[:room])
                data = data[room:]
            writer.write(engine.data_to_send())
            await writer.drain()
            if not room:
                window.clear()
                await window.wait()
