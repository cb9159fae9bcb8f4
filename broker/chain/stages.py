"""The hooks that a policy has a use for, in the groups that the runner calls."""

from collections.abc import Sequence
from typing import Any

from broker.chain.custom import CustomAddon, Hook
from broker.policy.model import Policy

RESOLVE = object()  # the place in a chain at which the host looks up the name

type Hooks = list[tuple[str, Hook]]


def hooks(addons: Sequence[Any], event: str) -> Hooks:
    found = [
        (
            addon.name,
            addon.hooks.get(event) if isinstance(addon, CustomAddon) else getattr(addon, event, None),
        )
        for addon in addons
    ]
    return [(name, hook) for name, hook in found if hook]


class Stages:
    """A built-in addon with `serves` is left out unless that is true of one of the policy's credentials."""

    def __init__(self, addons: Sequence[Any], policy: Policy) -> None:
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
        self.request = hooks(addons[:first_custom], "request")
        self.after_custom = hooks(addons[first_custom + len(custom) : resolve], "request")
        self.resolved = hooks(addons[resolve + 1 :], "request")
        self.response_head = hooks(own, "responseheaders")
        self.response = hooks(own, "response")
        self.message = hooks(own, "websocket_message")
