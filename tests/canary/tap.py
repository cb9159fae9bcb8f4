"""The `sitecustomize` of processes under `make canary`. It copies what they give a sandbox, before TLS and framing."""

import contextlib
import importlib.machinery
import os
import sys

COPIES = os.path.join(os.path.dirname(os.path.dirname(__file__)), "copies")


def keep(kind, owner, data):
    with contextlib.suppress(OSError), open(f"{COPIES}/{kind}-{os.getpid()}-{owner}", "ab") as file:
        file.write(data)


def before(kind, name, copy):
    original = getattr(kind, name)

    def tapped(self, *arguments, **options):
        copy(self, *arguments, **options)
        return original(self, *arguments, **options)

    setattr(kind, name, tapped)


def flat(fields):
    return b"".join(b"%b: %b\n" % field for field in fields or ())


def inform(stream, response):
    keep("sandbox", "heads", response.data.reason + b"\n" + flat(response.data.headers.fields))


def send(stream, data, end=False, trailers=None):
    keep("sandbox", stream.body_name, data)
    keep("sandbox", "heads", flat(trailers))


def respond(stream, response, data, end, trailers=None):
    stream.body_name = os.urandom(8).hex()  # a file for each, so that a compressed one can be unpacked
    inform(stream, response)
    if type(stream).__name__ != "_Buffer":  # which passes it to `send` itself
        send(stream, data, end, trailers)


def tap_streams(module):
    for kind in vars(module).values():
        if isinstance(kind, type) and kind.__module__ == module.__name__ and hasattr(kind, "respond"):
            for name, copy in (("inform", inform), ("respond", respond), ("send", send)):
                before(kind, name, copy)


def tap_websocket(module):
    before(module._Side, "_write", lambda side, frame: side._is_client and keep("sandbox", id(side), frame))


def tap_spool(module):
    before(module.Spool, "_spill", lambda spool, data: keep("temporary", id(spool), data))


TAPS = dict.fromkeys(
    ("broker.proxy.http1_server", "broker.proxy.http2_server", "broker.proxy.stock"), tap_streams
)
TAPS |= {"broker.proxy.websocket": tap_websocket, "broker.chain.spool": tap_spool}


def exec_module(loader, module, original=importlib.machinery.SourceFileLoader.exec_module):
    original(loader, module)
    if module.__name__ in TAPS:
        TAPS[module.__name__](module)


if sys.version_info >= (3, 12):  # noqa: UP036
    importlib.machinery.SourceFileLoader.exec_module = exec_module
