"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import gc
import importlib
from typing import Any

import click

from broker.cli.common import CannotAnswer
from broker.codes import Denial

_COMMANDS = "audit call check codes demo diff env explain host init learn pin run schema serve test"
_MODULES = {name: name for name in _COMMANDS.split()} | {"pin": "call", "schema": "check"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a name that is unknown, all are loaded, so that click can suggest one.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            self.add_command(getattr(importlib.import_module(f"broker.cli.{_MODULES[name]}"), name))
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        """A `Denial` that gets this far is why a command cannot start."""
        try:
            return super().invoke(ctx)
        except Denial as denial:
            from broker.observe.masking import startup_failure

            raise CannotAnswer(startup_failure(denial)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="egress-broker")
def main() -> None:
    """A forward proxy that keeps secrets out of sandboxes and holds their traffic to a policy."""
    gc.set_threshold(100_000)  # imports and large policies are many small objects that all stay
