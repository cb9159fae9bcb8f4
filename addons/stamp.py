"""Adds a credential's header, with its placeholder, to a request that has none."""

from mitmproxy import http

from broker.chain import review_of
from broker.policy.model import Credential


class Stamp:
    name = "stamp"

    def serves(self, credential: Credential) -> bool:
        return bool(credential.stamp)

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        review, data = review_of(flow), flow.request.data
        snapshot = review.snapshot
        for credential in snapshot.bindings.stamps_for(data.method.decode(), *review.allowed()):
            name, _, value = credential.stamp.encode().partition(b": ")
            taken = any(field[0].lower() == name.lower() for field in data.headers.fields)
            unused = credential.name not in snapshot.finder.names_in(data.path, data.headers.fields)
            if unused and not taken and snapshot.slots[credential.name].is_bound:
                data.headers.fields += ((name, value),)
                review.request_values[name.lower()] = value
                review.notes.setdefault("stamped", []).append(credential.name)
