"""Reads `from`, which says where a secret is kept."""

import re
import shlex

from broker.policy import readers
from broker.policy.document import Node
from broker.policy.files import PATH
from broker.policy.model import Source
from broker.policy.readers import Reader, list_of, matching, section, text

VARIABLE = matching(
    r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable", "write letters, digits and _, with no $"
)
_VALUE_KEYS = ("value", "literal", "secret", "token", "key", "password")
_WORDS = list_of(readers.string)


def _command(node: Node) -> tuple[str, ...]:
    line = text(shlex.split, "close the quote, or write the command as a list")
    words = _WORDS.read(node) if isinstance(node.value, list) else tuple(line.read(node))
    if not words:
        raise node.invalid("the command is empty; list the program and its arguments")
    if isinstance(node.value, str) and {"|", "||", "&&", ";", "<", ">"} & set(words):
        raise node.invalid("no shell runs the command; for pipes, write [sh, -c, '...']")
    return words


COMMAND = Reader(_command, _WORDS.schema)
_SOURCES = section(
    {
        "env": VARIABLE.about("A variable in the broker's environment."),
        "file": PATH.about("A file that holds the secret."),
        "command": COMMAND.about("A program that prints it. No shell is used."),
    }
)


def holds_a_value(node: Node) -> bool:
    return isinstance(node.value, str) or not node.entries().keys().isdisjoint(_VALUE_KEYS)


def _source(node: Node) -> Source:
    fix = "write {env: NAME}, {file: PATH} or {command: [PROGRAM, ...]}"
    variable = node.at("env").value
    if isinstance(variable, str) and not re.fullmatch(r"\$?\{?\w+\}?", variable):
        raise node.at("env").invalid(
            "this is not a variable's name; give the name, never the value", secret=True
        )
    if holds_a_value(node):
        raise node.invalid(f"this says where a secret is read from, and never holds one; {fix}", secret=True)
    if "refresh" in node.entries():
        raise node.entries()["refresh"][0].invalid("this is a key of the credential; write it beside `from`")
    values = _SOURCES.read(node)
    if len(values) != 1:
        raise node.invalid(f"a secret comes from exactly one of env, file and command; {fix}")
    ((kind, value),) = values.items()
    written = shlex.join(value) if kind == "command" else node.at(kind).value
    return Source(node.file.parent, written=f"{kind} {written}", **values)


SOURCE = Reader(
    _source,
    _SOURCES.schema | {"type": "object", "minProperties": 1, "maxProperties": 1, "examples": ["{env: NAME}"]},
)
