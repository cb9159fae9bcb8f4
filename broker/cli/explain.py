"""`egress-broker explain`"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import PATH, CannotAnswer, addon_option
from broker.cli.output import annotate, begin_offline, format_option, load_or_refuse, print_json, safe
from broker.observe.text import printable

if TYPE_CHECKING:
    from broker.policy.cases import Step

_COLOURS = {"pass": "green", "deny": "red", "not reached": "bright_black"}


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise ValueError("write a header as 'Name: value'")
    return name, value


def _body(text: str) -> str | Path:
    if text.startswith("@") and not (os.path.isfile(text[1:]) and os.access(text[1:], os.R_OK)):
        raise ValueError(f"cannot read the file {text[1:]!r}")
    return Path(text[1:]) if text.startswith("@") else text


def _step(method: str, url: str, options: dict[str, Any]) -> "Step":
    from broker.policy import cases

    parts = options["data"]
    if len(parts) > 1 and any(isinstance(part, Path) for part in parts):
        raise click.BadParameter("a file must be the whole body", param_hint="--data")
    request = cases.Request(
        url, method.upper(), options["header"], parts[0] if len(parts) == 1 else "&".join(parts)
    )
    status, headers, body = options["status"], options["response_header"], options["response_data"]
    response = cases.Response(status or 200, headers, body or "") if status or headers or body else None
    try:
        addresses = tuple(map(cases.parse_address, options["resolves_to"]))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--resolves-to") from None
    return cases.Step(
        request, response, addresses, repeat=options["repeat"], unavailable=options["unavailable"]
    )


@click.command()
@click.argument("policy", type=PATH)
@click.argument("method")
@click.argument("url")
@click.option("-H", "--header", type=_header, multiple=True, metavar="'NAME: VALUE'", help="May be repeated.")
@click.option(
    "-d", "--data", type=_body, multiple=True, metavar="TEXT|@FILE", help="The body. & joins several."
)
@click.option("--resolves-to", multiple=True, metavar="ADDRESS", help="What DNS answers.  [default: public]")
@click.option(
    "--repeat", type=click.IntRange(1, 100_000), default=1, metavar="N", help="Explain the Nth try."
)
@click.option("--unavailable", multiple=True, metavar="NAME", help="A credential whose source fails.")
@click.option("--status", type=click.IntRange(200, 999), metavar="CODE", help="A made-up response's status.")
@click.option("--response-header", type=_header, multiple=True, metavar="'NAME: VALUE'", help="Its headers.")
@click.option("--response-data", type=_body, metavar="TEXT|@FILE", help="Its body.")
@addon_option
@format_option
def explain(policy: Path, method: str, url: str, addon: tuple[Path, ...], style: str, **options: Any) -> None:
    """Show what the broker would do with a request, stage by stage. Nothing is sent.

    In any text, <secret:NAME> is a credential's stand-in value and <sample:DETECTOR> a made-up token.
    """
    from broker.authoring import explain as explanation
    from broker.authoring.offline import Offline
    from broker.authoring.remedies import remedy

    step, custom = _step(method, url, options), begin_offline(addon)
    loaded = load_or_refuse(policy, style)
    offline = Offline(loaded.policy, custom)
    try:
        offline.stand_ins.expand("".join(f"<secret:{name}>" for name in step.unavailable))
        outcome = offline.run([step])[0][-1]
    except ValueError as error:  # a stand-in for something that the policy does not have
        raise CannotAnswer(safe(error)) from None
    rule = explanation.deciding_rule(outcome)
    answer = outcome.record | {
        "ruleAt": rule and {"file": str(rule.place.file), "line": rule.place.line},
        "trace": explanation.trace(offline, outcome, with_response=step.response is not None),
        "outbound": explanation.outbound(offline, outcome),
        "remedy": remedy(loaded, offline, step, outcome)._asdict() if outcome.denial else None,
    }
    if style == "json":
        print_json(answer)
    else:
        _print(answer)
    if style == "github":
        title = f"{answer['method']} {answer['host']}{answer['path']}"
        message = f"{outcome.verdict}: {answer['planeReason']}" if outcome.denial else "allow"
        annotate("error" if outcome.denial else "notice", title, message, rule.place if rule else None)
    if outcome.denial:
        raise SystemExit(1)


def _print(answer: dict[str, Any]) -> None:
    if "code" in answer:
        click.echo(f"{click.style('DENY', 'red', bold=True)} {answer['code']} (HTTP {answer['status']})\n")
    else:
        reported = (
            f", though it would get {answer['wouldDeny']} without `report`" if "wouldDeny" in answer else ""
        )
        click.echo(f"{click.style('ALLOW', 'green', bold=True)}{reported}\n")
    width = max(len(row["stage"]) for row in answer["trace"])
    for row in answer["trace"]:
        verdict = click.style(row["verdict"], _COLOURS[row["verdict"]])
        click.echo(
            printable(f"  {row['stage']:<{width}}  ") + f"{verdict}  {printable(row['detail'])}".rstrip()
        )
    if sent := answer["outbound"]:
        lines = [f"{sent['method']} {sent['url']}", *(": ".join(pair) for pair in sent["headers"])]
        lines += ["", *sent["body"].split("\n")] if sent["body"] else []
        lines += [f"... {sent['bodyBytes']:,} bytes in all"] if sent["truncated"] else []
        _section("The upstream receives:", lines)
    if fix := answer["remedy"]:
        if fix["change"]:
            effect = "allows it" if fix["allows"] else "gets it further"
            order = ", with the rule first in `allow`" if "allow:" in fix["change"] else ""
            _section(
                f"The smallest change that {effect}. Merge it into your policy{order}:",
                fix["change"].splitlines(),
            )
        if fix["note"]:
            click.echo(f"\n{printable(fix['note'])}")


def _section(title: str, lines: list[str]) -> None:
    click.secho(f"\n{title}\n", bold=True)
    for line in lines:
        click.echo(f"  {printable(line)}".rstrip())
