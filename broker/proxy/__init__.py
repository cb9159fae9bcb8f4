"""The hosts of the chain: the broker's own server, and the adapter for stock mitmproxy."""
