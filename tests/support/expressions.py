"""Random regular expressions, each with a way to make texts that match it."""

from broker.scan.engine import Triggers

WORDS = ["ACME", "key", "id", "-", "_", "=", "secret", "x", "PRJ-", "%20", ":"]
CLASSES = {
    r"\d": "059", r"\s": " \n", r"\w": "a_Z9", "[A-Z]": "ABXZ", "[a-z]": "abxz", "[A-Za-z0-9]": "aZ09",
    "[ -]": " -", "[a-f0-9]": "af09", "[:=]": ":=", "[\"']": "\"'", ".": "a~ _", "[^&]": "Z~\n",
    "[A-O]": "AO", "[ -/]": " /",
}  # fmt: skip
REPEATS = [("?", 0, 1), ("*", 0, 4), ("+", 1, 4), ("{3}", 3, 3), ("{0,32}", 0, 4), ("{2,6}", 2, 6)]


def check_random_expressions(rng):
    """Hyperscan must find each text that is planted among filler and false starts."""
    chosen = [expression(rng) for _ in range(rng.choice([1, 1, 3]))]
    try:
        triggers = Triggers([(source, 0) for source, _ in chosen], 10**6)
    except ValueError:  # it matches empty text, or is too large
        return
    for _ in range(100):
        data, planted = "", set()
        for index, (_, make) in enumerate(chosen):
            text, filler = make(), rng.choice("~. x")
            data += text[: rng.randint(0, 3)] + filler * rng.randint(0, 140) + text
            planted.add((index, len(data)))
            data += filler * rng.choice([0, 0, 1, 40])
        assert planted <= set(triggers.hits(data.encode())), ([source for source, _ in chosen], data)


def expression(rng, depth=0):
    parts = [_repeated(rng, depth) for _ in range(rng.randint(1, 3) if depth else rng.randint(2, 6))]
    return "".join(source for source, _ in parts), lambda: "".join(make() for _, make in parts)


def _repeated(rng, depth):
    source, make = _atom(rng, depth)
    if rng.random() < 0.5 or len(source) > 30:  # some nested repeats take seconds to compile
        return source, make
    mark, least, most = rng.choice(REPEATS)
    return source + mark, lambda: "".join(make() for _ in range(rng.randint(least, most)))


def _atom(rng, depth):
    chance = rng.random()
    if chance < 0.35:
        word = rng.choice(WORDS)
        return f"(?:{word})", lambda: word
    if chance < 0.8 or depth > 1:
        source = rng.choice(list(CLASSES))
        return source, lambda: rng.choice(CLASSES[source])
    branches = [expression(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return f"(?:{'|'.join(source for source, _ in branches)})", lambda: rng.choice(branches)[1]()
