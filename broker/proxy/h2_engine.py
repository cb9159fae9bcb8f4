"""h2's state machine, set up and mended for a proxy. This is the only code that knows h2's private parts."""

from collections.abc import Iterable
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.settings
import hpack
from h2.settings import SettingCodes

from broker.chain.messages import MAX_HEAD_BYTES

MAX_STREAMS = 128
STREAM_WINDOW = 2**20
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


class Engine(h2.connection.H2Connection):
    def __init__(self, *, client_side: bool) -> None:
        # h2 would answer one bad header by closing every stream, so headers are checked later instead.
        super().__init__(
            h2.config.H2Configuration(
                client_side, validate_inbound_headers=False, validate_outbound_headers=False
            )
        )
        self.encoder = _PlainEncoder()
        self.local_settings = h2.settings.Settings(
            client_side,
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
                SettingCodes.MAX_FRAME_SIZE: _FRAME,
                SettingCodes.MAX_HEADER_LIST_SIZE: 4 * MAX_HEAD_BYTES,
            },
        )
        self.max_inbound_frame_size = _FRAME
        self.decoder.max_header_list_size = 4 * MAX_HEAD_BYTES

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
