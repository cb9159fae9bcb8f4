"""The chain: one mitmproxy addon per control."""

from collections.abc import Callable, Sequence

from addons.addresses import Addresses
from addons.budget import Budget
from addons.destination import Destination
from addons.dlp import Dlp
from addons.emulate import Emulate
from addons.exclusive import Exclusive
from addons.header_rules import HeaderRules
from addons.placeholders import Placeholders
from addons.redirects import Redirects
from addons.response_secrets import ResponseSecrets
from addons.sign import Sign
from addons.sizes import RequestSize, ResponseSize
from addons.stamp import Stamp
from addons.substitute import Substitute
from addons.well_formed import WellFormed
from addons.whole_pushes import WholePushes
from broker.chain.custom import CustomAddon
from broker.chain.stages import RESOLVE


def chain(
    custom: Sequence[CustomAddon],
    budget: Budget,
    is_own: Callable[[str, int], bool],
    clock: Callable[[], float],
) -> list[object]:
    """The order of checks. The first denial gives the code."""
    return [
        WellFormed(),
        Destination(),
        HeaderRules(),
        RequestSize(),
        Emulate(),
        Stamp(),
        Placeholders(),
        Exclusive(),
        Dlp(),
        *custom,  # their response hooks run last, once the response has been scanned
        budget,
        RESOLVE,
        Addresses(is_own),
        Substitute(),
        Sign(),
        ResponseSecrets(),
        Redirects(clock),
        ResponseSize(),
        WholePushes(),
    ]
