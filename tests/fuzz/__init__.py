"""Fuzzes the parsers that this project wrote: `python -m tests.fuzz [TARGET...] [--seconds N]`."""
