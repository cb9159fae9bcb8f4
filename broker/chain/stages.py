"""The hooks that a policy has a use for, in the groups that the runner calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mitmproxy import http

from broker.chain.custom import CustomAddon, Hook
from broker.policy.model import Policy

RESOLVE = object()  # the place in a chain at which the host looks up the name

type Hooks = list[tuple[str, Hook]]


def _hooks(addons: Sequence[Any], event: str, trace: set[str] | None) -> Hooks:
    found = []
    for addon in addons:
        if hook := addon.hooks.get(event) if isinstance(addon, CustomAddon) else getattr(addon, event, None):
            found.append((addon.name, hook if trace is None else _traced(addon.name, hook, trace)))
    return found


def _traced(name: str, hook: Hook, trace: set[str]) -> Hook:
    def traced(flow: http.HTTPFlow) -> None:
        trace.add(name)
        hook(flow)

    return traced


class Stages:
    """A built-in addon with `serves` is left out unless that is true of one of the policy's credentials."""

    def __init__(self, addons: Sequence[Any], policy: Policy, trace: set[str] | None = None) -> None:
        """Each stage that runs adds its name to `trace`."""
        hooks = partial(_hooks, trace=trace)
        self.policy, credentials = policy, policy.credentials.values()
        addons = [
            each for each in addons if not hasattr(each, "serves") or any(map(each.serves, credentials))
        ]
        self.names = [addon.name for addon in addons if addon is not RESOLVE]
        custom = [addon for addon in addons if isinstance(addon, CustomAddon)]
        own = [addon for addon in addons if addon is not RESOLVE and addon not in custom]
        resolve = addons.index(RESOLVE)
        first_custom = addons.index(custom[0]) if custom else resolve
        self.request_head = hooks(own, "requestheaders")
        self.request_trailers = hooks(own, "requesttrailers")
        self.request = hooks(addons[:first_custom], "request")
        self.after_custom = hooks(addons[first_custom + len(custom) : resolve], "request")
        self.resolved = hooks(addons[resolve + 1 :], "request")
        self.response_head = hooks(own, "responseheaders")
        self.response_trailers = hooks(own, "responsetrailers")
        self.message = hooks(own, "websocket_message")
        self.custom_request_head = hooks(custom, "requestheaders")
        self.custom_request = hooks(custom, "request")
        self.custom_response_head = hooks(custom, "responseheaders")
        self.custom_response = hooks(custom, "response")
        self.custom_message = hooks(custom, "websocket_message")
