"""The egress broker: policy, scanner, chain runner and the servers that host the chain."""
