"""Valkey or Redis, for what several hosts share.

The server sees neither a value nor its id. Each is sealed with AES-GCM under a key made from both the
hosts' shared key and the id, so a copy of the database and that key together open nothing whose id is secret.
"""

import asyncio
import contextlib
import hmac
import os
from collections.abc import AsyncIterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from broker.codes import Code, Denial

NONCE = 12
_CONNECTIONS = 32


class SharedServer:
    def __init__(self, url: str, key: bytes, seconds: float) -> None:
        """Raises a ValueError for a bad URL."""
        url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
        # A command that was sent again could report its own first attempt as someone else's.
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=_CONNECTIONS,
            retry=Retry(NoBackoff(), 0),
            # `asking` keeps the time. These would end any wait after 5 seconds, and the pool's after 20.
            socket_timeout=None,
            socket_connect_timeout=None,
            timeout=None,
        )
        self.redis = Redis.from_pool(pool)
        self._key, self._seconds = key, seconds

    def _derive(self, purpose: bytes, own_id: str) -> bytes:
        return hmac.digest(self._key, purpose + b":" + own_id.encode(errors="replace"), "sha256")

    def name(self, kind: str, own_id: str) -> str:
        """The braces keep it on one shard with any name that starts so."""
        return f"egress-broker:{kind}:{{{self._derive(b'name', own_id).hex()}}}"

    def seal(self, own_id: str, value: bytes) -> bytes:
        nonce = os.urandom(NONCE)
        return nonce + AESGCM(self._derive(b"seal", own_id)).encrypt(nonce, value, None)

    def open(self, own_id: str, sealed: bytes) -> bytes | None:
        """None if it has been altered."""
        with contextlib.suppress(InvalidTag, ValueError):
            return AESGCM(self._derive(b"seal", own_id)).decrypt(sealed[:NONCE], sealed[NONCE:], None)
        return None

    @contextlib.asynccontextmanager
    async def asking(self, if_late: Code = Code.GRANT_STORE_UNAVAILABLE) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._seconds):
                yield
        except (TimeoutError, exceptions.TimeoutError):
            raise Denial(if_late, f"the store gave no answer in {self._seconds:g}s") from None
        except (exceptions.RedisError, OSError) as error:
            lasting = isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError)
            reason = f"the store failed: {str(error)[:200]}"
            raise Denial(Code.GRANT_STORE_UNAVAILABLE, reason, lasting=lasting) from None
