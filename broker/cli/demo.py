"""`egress-broker demo`"""

import click


@click.command()
def demo() -> None:
    """Show each control at work, on real requests to a local server. Needs no network."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.syntax import Syntax
    from rich.text import Text

    from broker.demo import POLICY, run_demo

    console = Console(highlight=False)
    console.print("[bold]The policy[/]\n")
    console.print(
        Padding(Syntax(POLICY.read_text().strip(), "yaml", background_color="default"), (0, 2), expand=False)
    )
    console.print("\n[bold]What a sandbox tries, through a real broker, over TLS[/]\n")
    outcomes = run_demo()
    for outcome in outcomes:
        verdict = (f"{outcome.status} {outcome.code or 'allowed'}", "red" if outcome.code else "green")
        surprise = ("" if outcome.as_expected else "  UNEXPECTED", "bold reverse")
        console.print(Text.assemble((f"  {outcome.title}\n", "bold"), "    sandbox   ", verdict, surprise))
        for label, text in (("upstream", outcome.upstream_saw), ("audit", outcome.reason)):
            if text:
                console.print(Text(f"    {label:<10}{text}", "dim"), soft_wrap=True)
        console.print()
    if not all(outcome.as_expected for outcome in outcomes):
        raise SystemExit(1)
    console.print("Next: write a policy of your own, and run [bold]egress-broker serve --policy FILE[/]")
