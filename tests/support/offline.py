"""Runs the real chain on a request, as far as the point where a host would resolve its name."""

import json

import yaml
from mitmproxy import connection, http

from broker.assemble import assemble
from broker.chain.messages import make_headers, make_request
from broker.proxy.own_ports import OwnPorts
from tests.support.upstream import _encode

_CLIENT = connection.Client(peername=("", 0), sockname=("", 0))
_SERVER = connection.Server(address=None)


class Offline:
    def __init__(self, directory, **sections):
        (directory / "policy.yaml").write_text(
            yaml.safe_dump({"version": 1, "allow": ["*.test"], **sections})
        )
        self._chain = assemble(directory / "policy.yaml", OwnPorts(), audit=directory / "audit.jsonl")
        self._records = (directory / "audit.jsonl").open()
        self._records.seek(0, 2)

    def send(self, host="api.test", path="/", headers=(), body=b"", trailers=()):
        """Returns the audit record."""
        chain, flow, denial = self._chain, http.HTTPFlow(_CLIENT, _SERVER), None
        fields = _encode({"Host": host, **dict(headers)})
        flow.request = make_request(b"POST", b"https", host.encode(), path.encode(), b"HTTP/1.1", fields)
        review = chain.open(flow, None)
        try:
            chain.request_head(review)
            for piece in [body] if isinstance(body, bytes) else body:
                list(review.request_inspection.feed(piece))
            flow.request.data.trailers = make_headers(_encode(trailers))
            list(chain.request(review))
        except Exception as error:
            denial = chain.denial_for(review, error)
        chain.close(review, denial)
        return json.loads(self._records.readline())

    def finds(self, **request):
        return {finding["detector"] for finding in self.send(**request).get("findings", ())}
