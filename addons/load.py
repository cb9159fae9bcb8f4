"""Loads the chain in stock mitmproxy:

mitmdump -s addons/load.py --set egress_policy=policy.yaml
"""

from broker.assemble import assemble
from broker.proxy.stock import StockHost

addons = [StockHost(assemble)]
