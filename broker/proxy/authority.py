"""The CA that the sandbox trusts, and the TLS contexts that stand in for each host."""

import contextlib
import os
import ssl
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import lru_cache
from weakref import WeakKeyDictionary

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from broker.policy.hosts import normalize_host
from broker.proxy.certificates import PublicKey, SigningKey, new_ca, new_intermediate, new_key, new_leaf

MAX_SESSIONS = 64  # for one host
_DAY = 86400


def key_pem(key: SigningKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` loads keys from files only, and these should not touch a disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


class Authority:
    def __init__(self, chain: Sequence[x509.Certificate], key: SigningKey) -> None:
        """`chain` starts with the certificate for `key`."""
        self._key = key
        self._leaf_key = new_key()  # so that the CA's own key is never used in a handshake
        self._leaf_key_pem = key_pem(self._leaf_key)
        self._context_on = lru_cache(512)(self._new_context)
        self._server_names: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self.renew(chain)

    def renew(self, chain: Sequence[x509.Certificate]) -> None:
        """Takes other certificates for the same key."""
        self.chain = chain
        self._intermediates = b"".join(
            certificate.public_bytes(Encoding.PEM)
            for certificate in chain
            if certificate.issuer != certificate.subject
        )
        self._context_on.cache_clear()

    def sign_intermediate(self, key: PublicKey, life: timedelta) -> x509.Certificate:
        return new_intermediate(key, life, self.chain[0], self._key)

    @classmethod
    def fresh(cls) -> "Authority":
        key = new_key()
        return cls([new_ca(key)], key)

    @property
    def pem(self) -> bytes:
        return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in self.chain)

    def context(self, host: str) -> ssl.SSLContext:
        day = int(time.time() // _DAY)  # a new leaf each day, long before expiry
        # OpenSSL keeps 20,480 sessions of TLS 1.2 in each context, and `ssl` can neither stop nor flush that.
        if self._context_on(host, day).session_stats()["number"] >= MAX_SESSIONS:
            self._context_on.cache_clear()
        return self._context_on(host, day)

    def server_name(self, tls: ssl.SSLObject) -> str | None:
        """The SNI of a finished handshake."""
        return self._server_names.pop(tls, None)

    def _on_server_name(self, tls: ssl.SSLObject | ssl.SSLSocket, name: str | None, _context: object) -> None:
        if name is not None:
            self._server_names[tls] = name
            # If it is not the tunnel's host, the handshake must succeed for the client to read the denial.
            with contextlib.suppress(ValueError):
                tls.context = self.context(normalize_host(name))

    def _new_context(self, host: str, _day: int) -> ssl.SSLContext:
        leaf = new_leaf(host, self._leaf_key, self.chain[0], self._key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.sni_callback = self._on_server_name
        with (
            _as_file(leaf.public_bytes(Encoding.PEM) + self._intermediates) as certificates,
            _as_file(self._leaf_key_pem) as key,
        ):
            context.load_cert_chain(certificates, key)
        return context
