"""Runs the addon chain for any host. The names below are what an addon needs."""

from broker.chain.inspection import Inspector
from broker.chain.review import Review, review_of
from broker.codes import Code, Denial

__all__ = ["Code", "Denial", "Inspector", "Review", "review_of"]
