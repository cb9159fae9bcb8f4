"""`egress-broker diff`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import PATH
from broker.cli.output import annotate, begin_offline, format_option, load_or_refuse, masked, print_json, safe

if TYPE_CHECKING:
    from broker.authoring.changes import Change
    from broker.policy.cases import Body, Step

_MEANINGS = {
    "equal": "both policies treat every request alike",
    "narrower": "the new policy allows nothing that the old one refuses",
    "wider": "the new policy allows more",
    "mixed": "the new policy allows more in some ways, and less in others",
}
_SHOWN_OTHERS = 3


@click.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.option("--allow-narrower", is_flag=True, help="Exit with 0 if NEW is narrower, as if it were equal.")
@format_option
def diff(old: Path, new: Path, allow_narrower: bool, style: str) -> None:
    """Say whether NEW is equal to OLD, narrower, wider or mixed, with an example of each change."""
    from broker.authoring.diff import compare

    begin_offline()
    before, after = load_or_refuse(old, style).policy, load_or_refuse(new, style).policy
    found, dropped = compare(before, after), sorted(before.credentials.keys() - after.credentials.keys())
    notes = [
        f"The broker no longer holds the secret of {name!r}, so it cannot search for it." for name in dropped
    ]
    groups = {
        "widenings": [_as_data(change, widens=True) for change in found.widenings],
        "narrowings": [_as_data(change, widens=False) for change in found.narrowings],
    }
    if style == "json":
        print_json({"verdict": found.verdict, **groups, "notes": notes})
    else:
        colour = "red" if found.widenings else "green"
        click.echo(f"{click.style(found.verdict, colour, bold=True)}: {_MEANINGS[found.verdict]}")
        marks = (click.style("+", "red"), click.style("-", "green"))
        for rows, mark in zip(groups.values(), marks, strict=True):
            for row in rows:
                click.echo(f"\n{mark} " + "\n    ".join(map(safe, _lines(row))))
        for note in notes:
            click.echo(f"\n{note}")
    if style == "github":
        for change, row in zip(found.widenings, groups["widenings"], strict=True):
            annotate("warning", "The policy is wider", "\n".join(_lines(row)), change.place)
    if found.widenings or (found.narrowings and not allow_narrower):
        raise SystemExit(1)


def _as_data(change: "Change", *, widens: bool) -> dict[str, Any]:
    order = 1 if widens else -1
    old, new = (change.tight, change.loose)[::order]
    verdict = change.verdicts[::order][1].partition(",")[0] if change.verdicts else "allow"
    return {
        "kind": change.kind,
        "subject": masked(change.subject),
        "old": masked(old),
        "new": masked(new),
        "file": change.place and str(change.place.file),
        "line": change.place and change.place.line,
        "example": change.example and _as_case(change.example) | {"expect": verdict},
        "verdicts": change.verdicts and dict(zip(("old", "new"), change.verdicts[::order], strict=True)),
        "proven": change.proven or bool(change.verdicts),
        "others": change.others,
    }


def _as_case(step: "Step") -> dict[str, Any]:
    """In the form of a test, so that it can be pasted into one."""

    def body(value: "Body") -> object:
        return {"size": value} if isinstance(value, int) else value

    def given(**values: Any) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value}

    request, response = step.request, step.response
    return given(
        request=given(
            method=request.method, url=request.url, headers=dict(request.headers), body=body(request.body)
        ),
        response=response
        and given(body=body(response.body), after=response.after and f"{response.after:f}s"),
        resolves_to=list(step.resolves_to),
        redirects=list(step.redirects),
        repeat=step.repeat > 1 and step.repeat,
        wait=step.wait and f"{step.wait:f}s",
    )


def _lines(row: dict[str, Any]) -> list[str]:
    where = f" ({Path(row['file']).name}:{row['line']})" if row["file"] else ""
    lines = [f"{row['subject']}{where}: {row['old']} -> {row['new']}"]
    if example := row["example"]:
        lines.append(f"{'example' if row['verdicts'] else 'applies to'}: {_sentence(example)}")
    if verdicts := row["verdicts"]:
        lines.append(f"that gets: {verdicts['old']} -> {verdicts['new']}")
    elif not row["proven"]:
        lines.append("this may change nothing, but that cannot be shown")
    if others := row["others"]:
        lines.append(
            f"also: {', '.join(others[:_SHOWN_OTHERS])}{', and more' * (len(others) > _SHOWN_OTHERS)}"
        )
    return lines


def _sentence(case: dict[str, Any]) -> str:
    def body(value: Any) -> str:
        return f"{value['size']:,} bytes" if isinstance(value, dict) else str(value)

    request, response = case["request"], case.get("response", {})
    parts = [f"{request['method']} {request['url']}"]
    parts += [f"with {name}: {value}" for name, value in request.get("headers", {}).items()]
    parts += [f"sending {body(request['body'])}"] if "body" in request else []
    parts += [f"resolving to {address}" for address in case.get("resolves_to", ())]
    parts += [f"answered with {body(response['body'])}"] if "body" in response else []
    parts += [f"answered after {float(response['after'][:-1]):g}s"] if "after" in response else []
    if hops := case.get("redirects"):
        parts.append(f"redirected to {hops[0]}" if len(hops) == 1 else f"redirected {len(hops)} times")
    parts += [f"sent {case['repeat']:,} times"] if "repeat" in case else []
    parts += [f"{float(case['wait'][:-1]):g}s after the start"] if "wait" in case else []
    return ", ".join(parts)
