"""An operator's CA, for guests that have trust built in. Its key stays with the supervisor."""

import asyncio
import contextlib
from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, load_der_public_key

from broker.host.workers import ANSWER_SECONDS, Worker
from broker.proxy.authority import Authority
from broker.proxy.ca_files import public_files


class OperatorCa:
    def __init__(self, authority: Authority, seconds: float) -> None:
        """Each worker's intermediate lasts for `seconds`."""
        constraints = authority.chain[0].extensions.get_extension_for_class(x509.BasicConstraints).value
        if constraints.path_length == 0:
            raise ValueError("its path length is 0, so it cannot sign the intermediate that each worker gets")
        self._authority, self._seconds = authority, seconds
        self.files = public_files(authority)

    async def certify(self, worker: Worker) -> None:
        key = load_der_public_key(worker.hello["key"])
        assert isinstance(key, ec.EllipticCurvePublicKey)
        own = self._authority.sign_intermediate(key, timedelta(seconds=self._seconds))
        await worker.ask(ANSWER_SECONDS, "certify", own.public_bytes(Encoding.PEM) + self._authority.pem)

    async def keep_certified(self, worker: Worker) -> None:
        with contextlib.suppress(OSError):
            while True:
                await asyncio.sleep(self._seconds / 3)
                await asyncio.shield(self.certify(worker))
