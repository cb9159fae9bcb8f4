"""Asks git clients to push whole objects, so that DLP can read them.

In a thin pack, a changed file is a delta against the server's copy. When a real token replaces a
stand-in such as `ghp_xxxx`, the delta copies the prefix from there, and no detector can see a token.
gitprotocol-capabilities(5) lets a server forbid thin packs with `no-thin`.
"""

import re

from mitmproxy import http

from broker.chain import review_of

# The first ref's pkt-line: its length, the ref, a NUL, and the capabilities.
_FIRST_REF = re.compile(rb"([0-9a-f]{4})([0-9a-f]{40}(?:[0-9a-f]{24})? [^\0\n]+\0)")


class WholePushes:
    name = "whole_pushes"

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        review = review_of(flow)
        if review.response_values.get(b"content-type", b"").startswith(b"application/x-git-receive-pack-adv"):
            review.rewrite = _forbid_thin_packs


def _forbid_thin_packs(advertisement: bytes) -> bytes:
    match = _FIRST_REF.search(advertisement, 0, 65536)
    if not match:
        return advertisement
    line = b"%04x%bno-thin " % (int(match[1], 16) + len(b"no-thin "), match[2])
    return advertisement[: match.start()] + line + advertisement[match.end() :]
