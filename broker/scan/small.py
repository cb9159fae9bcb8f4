"""The search through encodings, for text that is small enough to search without a pause."""

import re
from itertools import chain

from broker.scan.findings import Finding, ScanError, UnpacksTooFar
from broker.scan.scanner import Scanner
from broker.scan.search import Search, looks_encoded

MOST_UNPACKED = 2**20

type Located = tuple[Finding, tuple[str, ...]]  # with the encodings that it was inside


def search_small(
    scanner: Scanner, detectors: frozenset[str], most_unpacked: int, data: bytes
) -> list[Located]:
    if not looks_encoded(scanner, detectors, data):
        return [(finding, ()) for finding in scanner.find(data, detectors)]
    found: list[Located] = []
    search = Search(
        scanner,
        detectors,
        lambda findings, trail: found.extend((finding, trail) for finding in findings),
        min(most_unpacked, MOST_UNPACKED),
    )
    for _ in chain(search.feed(data), search.finish()):
        pass
    return found


def conceal(scanner: Scanner, text: str) -> str:
    """Masks findings, and also each stretch of `text` that holds one in an encoding."""

    def hide(match: re.Match[str]) -> str:
        data = match[0].encode(errors="replace")
        try:  # without dots too, since a host name cuts its data into labels
            found = search_small(
                scanner, scanner.everything, MOST_UNPACKED, data + b"\n\n" + data.replace(b".", b"")
            )
        except (ScanError, UnpacksTooFar):
            return "[unscannable]"
        return next(
            (f"[{finding.detector}]" for finding, trail in found if trail or finding.credential), match[0]
        )

    text = scanner.mask(text)
    if re.sub(r"(?s).+", hide, text) == text:
        return text
    return re.sub(
        r"(?s).+", hide, re.sub(r"[^\s:]{8,}", hide, re.sub(r"[^\s/:]{8,}", hide, text, count=64), count=64)
    )
