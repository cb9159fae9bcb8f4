"""What a scan returns or raises."""

import hashlib
from typing import NamedTuple

BOUND = "bound_secret"
OPAQUE = "opaque_archive"


class Finding(NamedTuple):
    detector: str
    start: int
    end: int
    fingerprint: str | None = None
    credential: str | None = None  # set when the detector is BOUND
    whole: bool = True  # False if some of the secret may lie beyond `end`


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


def fingerprint(detector: str, value: bytes) -> str | None:
    """A stable name for an accepted finding. A short value gets none: its hash could be reversed."""
    return (
        hashlib.sha256(b"%s:%s" % (detector.encode(), value)).hexdigest()[:16] if len(value) >= 20 else None
    )


def marker(detector: str) -> bytes:
    """What redaction leaves. It needs no escaping in JSON, XML, a URL or a header."""
    return b"REDACTED-" + detector.encode()


class ScanError(Exception):
    """The scan could not finish, so nothing is known about the data."""


class DecodeError(Exception):
    """The data is not in the encoding that it claims."""


class UnpacksTooFar(Exception):
    """Archives in the data unpack to more than is allowed."""
