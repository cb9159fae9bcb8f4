"""Recognises text that ends in the middle of an escape, where nothing may be cut out or put in."""

import re

LONGEST_OPEN = len(r"\u123")

OPEN_JSON = re.compile(rb"\\(?:u[0-9A-Fa-f]{0,3})?\Z")
OPEN_PERCENT = re.compile(rb"%[0-9A-Fa-f]?\Z")
OPEN_EITHER = re.compile(OPEN_JSON.pattern + b"|" + OPEN_PERCENT.pattern)
