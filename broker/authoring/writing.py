"""Writes parts of a policy file. Values go through the YAML library, so that text stays text."""

import sys
from typing import Any

import yaml

from broker.policy.hosts import Target


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


class Block(dict[str, Any]):
    """A mapping that gets a line for each key, however small it is."""


_Dumper.add_representer(
    Block, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, flow_style=False)
)


def to_yaml(value: dict[str, Any]) -> str:
    return yaml.dump(
        Block(value), Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=sys.maxsize
    )


def host_text(target: Target) -> str:
    """As an allow rule names it."""
    return target.origin.removeprefix("https://")
