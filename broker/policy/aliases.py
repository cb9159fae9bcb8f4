"""Look-alike aliases: placeholders with the shape of a vendor's token, for SDKs that check it."""

import hashlib
import re

from broker.policy.model import PLACEHOLDER_PREFIX
from broker.scan.detectors import GROUPS
from broker.scan.scanner import Scanner

SHORTEST, LONGEST = 16, 1024
_GAP = re.compile(r"\{(\d{1,4})\}")
_DISTINCT = 8  # digits that tell one credential's alias from another's


def alias_from(template: str, name: str) -> str:
    """Each `{N}` becomes N digits from 2 to 7, which every token's alphabet has.

    All but the last few are the same digit, so that no detector, here or elsewhere, takes it for a token.
    """
    length = sum(map(int, _GAP.findall(template)))
    distinct = "".join(str(2 + byte % 6) for byte in hashlib.sha256(name.encode()).digest()[:_DISTINCT])
    digits = iter(distinct.rjust(length, "2"))
    alias = _GAP.sub(lambda gap: "".join(next(digits) for _ in range(int(gap[1]))), template)
    if not re.fullmatch(r"[A-Za-z0-9._~:-]+", alias) or PLACEHOLDER_PREFIX in alias:
        raise ValueError('an alias has letters, digits and . _ ~ : - only; write one such as "ghp_{36}"')
    if not SHORTEST <= len(alias) <= LONGEST or 0 < length < SHORTEST:
        raise ValueError(
            f"an alias has {SHORTEST} to {LONGEST} characters; any gaps must add up to {SHORTEST} or more"
        )
    if not length and Scanner((), {}).find(alias.encode(), GROUPS["secrets"]):
        raise ValueError('this looks like a real token; write its random part as a gap, as in "ghp_{36}"')
    return alias
