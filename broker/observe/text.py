"""Text for people to read."""

import logging


def printable(text: str) -> str:
    """With control characters escaped, so that it can neither drive a terminal nor start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.INFO, format="egress-broker: %(message)s")
