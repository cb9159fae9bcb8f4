"""Governed tool calls: a tool runs once, in a sandbox of its own, and the caller gets a result or a code."""
