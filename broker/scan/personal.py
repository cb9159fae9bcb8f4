"""Detectors that a policy must ask for: personal data, and JSON Web Tokens.

A number counts only if it passes its scheme's check, by python-stdnum or phonenumbers. One that is
just a row of digits must also follow its name, since a tenth of all numbers pass a check digit.
"""

import base64
import importlib
import json
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from broker.scan.patterns import Pattern

# Not within a longer word, number, decimal fraction or dashed id; an escaped line break is a space.
_BEFORE = r"(?:(?<![0-9A-Za-z_+%])(?!(?<=\\)[nrtu])(?<![0-9][.,])(?<![0-9A-Fa-f]{2}-)|(?<=\\[nrt]))"
_GATE_BEFORE = r"(?:^|[^0-9A-Za-z.]|\\[nrt]|(?:^|\D)\.)"  # the same, more loosely
_AFTER = r"(?![0-9A-Za-z_]|[.,-][0-9]|-[0-9A-Fa-f]{4})"

_ISSUERS = re.compile(
    r"4(?:\d{15}|\d{18})|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}|3[47]\d{13}"
    r"|3(?:0[0-5]|[689]\d)\d{11}|35(?:2[89]|[3-8]\d)\d{12}|6(?:011|4[4-9]\d|[25]\d\d)\d{12}"
)
_FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "mjs", "ts", "css", "json", "service"}


def _stdnum(module: str) -> Callable[[str], bool]:
    return lambda text: bool(importlib.import_module(f"stdnum.{module}").is_valid(text))


def _is_card(text: str) -> bool:
    digits = text.replace(" ", "").replace("-", "")
    return bool(_ISSUERS.fullmatch(digits)) and _stdnum("luhn")(digits)


def _is_email(text: str) -> bool:
    user, _, domain = text.partition("@")
    return user != "git" and domain.rpartition(".")[2].lower() not in _FILE_ENDINGS


def _is_phone(text: str) -> bool:
    import phonenumbers

    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(text, "US"))
    except phonenumbers.NumberParseException:
        return False


def _is_jwt(text: str) -> bool:
    try:
        return "alg" in json.loads(base64.urlsafe_b64decode(text.partition(".")[0] + "=="))
    except (ValueError, RecursionError):
        return False


def _iban_expression() -> str:
    # Each country has its own length, which tells where the number ends and the next word begins.
    from stdnum import numdb

    lengths: dict[int, list[str]] = {}
    for _, country, _, properties, _ in numdb.get("iban").prefixes:
        lengths.setdefault(sum(map(int, re.findall(r"\d+", properties["bban"]))), []).append(country)
    return "|".join(
        rf"(?:{'|'.join(countries)})\d\d(?: ?[A-Z0-9]){{{n}}}" for n, countries in lengths.items()
    )


class _Kind(NamedTuple):
    """`shaped` counts anywhere, and `bare` only after one of its `names`."""

    valid: Callable[[str], bool]
    shaped: str | Callable[[], str] = ""
    bare: str = ""
    names: str = ""
    gate: str = ""  # what Hyperscan looks for first, if not the expressions themselves
    reach: int = 64


_NATIONAL_IDS = {
    "us_ssn": _Kind(_stdnum("us.ssn"), r"\d{3}-\d\d-\d{4}", r"\d{3} ?\d\d ?\d{4}", "ssn|social.?security"),
    "au_tfn": _Kind(_stdnum("au.tfn"), "", r"\d{3} ?\d{3} ?\d{2,3}", "tfn|tax.?file"),
    "br_cpf": _Kind(_stdnum("br.cpf"), r"\d{3}\.\d{3}\.\d{3}-\d\d", r"\d{11}", "cpf"),
    "ca_sin": _Kind(_stdnum("ca.sin"), r"\d{3}-\d{3}-\d{3}", r"\d{3} ?\d{3} ?\d{3}", "sin|social.?insurance"),
    "cn_ric": _Kind(_stdnum("cn.ric"), r"[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dX]"),
    "de_tax_id": _Kind(_stdnum("de.idnr"), "", r"\d\d ?\d{3} ?\d{3} ?\d{3}", "idnr|steuer.?id[a-z]*|tax.?id"),
    "es_dni": _Kind(lambda text: _stdnum("es.dni")(text) or _stdnum("es.nie")(text), r"[0-9XYZ]\d{7}-?[A-Z]"),
    "fr_nir": _Kind(
        _stdnum("fr.nir"),
        r"[12] \d\d \d\d \d[\dAB] \d{3} \d{3} \d\d",
        r"[12]\d{5}[\dAB]\d{8}",
        "nir|insee|sociale",
    ),
    "in_aadhaar": _Kind(_stdnum("in_.aadhaar"), "", r"[2-9]\d{3}[ -]?\d{4}[ -]?\d{4}", "aadhaa?r|uidai"),
    "in_pan": _Kind(_stdnum("in_.pan"), r"[A-Z]{5}\d{4}[A-Z]"),
    "it_codice_fiscale": _Kind(_stdnum("it.codicefiscale"), r"[A-Z]{6}\d\d[A-EHLMPRST]\d\d[A-Z]\d{3}[A-Z]"),
    "nl_bsn": _Kind(_stdnum("nl.bsn"), "", r"\d{4}\.?\d\d\.?\d{3}", "bsn|burgerservicenummer"),
    "pl_pesel": _Kind(_stdnum("pl.pesel"), "", r"\d{11}", "pesel"),
    "se_personnummer": _Kind(
        _stdnum("se.personnummer"), r"\d{6}-\d{4}", r"(?:\d\d)?\d{6}-?\d{4}", "personnummer"
    ),
    "uk_nhs": _Kind(_stdnum("gb.nhs"), "", r"\d{3}[ -]?\d{3}[ -]?\d{4}", "nhs"),
    # It has no check digit, only letters that are never issued.
    "uk_nino": _Kind(
        lambda text: text[:2] not in ("BG", "GB", "KN", "NK", "NT", "TN", "ZZ"),
        r"[A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z] ?\d\d ?\d\d ?\d\d ?[A-D]",
    ),
}
_PERSONAL = {
    "credit_card": _Kind(
        _is_card,
        r"[2-6]\d{3}(?:\d{10,15}|(?: \d{4}){3}|(?:-\d{4}){3}| \d{6} \d{4,5}|-\d{6}-\d{4,5})",
    ),
    "iban": _Kind(_stdnum("iban"), _iban_expression, gate=_GATE_BEFORE + r"[A-Z]{2}\d\d(?: ?[A-Z0-9]){8}"),
    "email": _Kind(
        _is_email,
        r"(?![._+-])(?:[A-Za-z0-9._+-]|\xc3[\x80-\xbf]|\\u00[c-fC-F][0-9a-fA-F]){1,64}+"
        r"@(?:[A-Za-z0-9-]{1,63}+\.){1,8}[A-Za-z]{2,24}",
        gate=r"[A-Za-z0-9_+\x80-\xbf-]@[A-Za-z0-9-]+\.[A-Za-z0-9]",
        reach=600,
    ),
    "phone": _Kind(
        _is_phone, r"\+[1-9](?:[ .-]?\(?\d\)?){7,14}|(?:\([2-9]\d\d\) ?|[2-9]\d\d[.-])\d{3}[.-]\d{4}"
    ),
    **_NATIONAL_IDS,
}
_JWT = _Kind(
    _is_jwt, r"eyJ[\w-]{10,4000}+\.[\w-]{2,16000}+\.[\w-]{16,2000}+", gate=r"eyJ[\w-]{10,}\.", reach=0
)
_KINDS = {"jwt": _JWT, **_PERSONAL}

OPT_IN_GROUPS = {name: frozenset({name}) for name in _KINDS}
OPT_IN_GROUPS |= {"pii": frozenset(_PERSONAL), "national_ids": frozenset(_NATIONAL_IDS)}


@cache
def opt_in(name: str) -> Pattern | None:
    kind = _KINDS.get(name)
    if kind is None:
        return None
    shaped = kind.shaped() if callable(kind.shaped) else kind.shaped
    labelled = rf"(?i:(?:{kind.names})(?:.?(?:number|num|no|nr|id))?)[\\\"' \t:=#._-]{{1,12}}"
    forms, gates = [], []
    if shaped:
        forms.append(f"{_BEFORE}(?P<secret>{shaped})")
        gates.append(kind.gate or f"{_GATE_BEFORE}(?:{shaped})(?:[^0-9A-Za-z]|$)")
    if kind.bare:
        forms.append(f"(?:(?<![A-Za-z])|(?<=\\\\[nrt])){labelled}(?P<secret>{kind.bare})")
        gates.append(rf"{labelled}\d\d")
    expression = f"(?:{'|'.join(forms)}){_AFTER}"
    return Pattern(
        name, expression, "|".join(gates), kind.valid, guessable=kind is not _JWT, reach=kind.reach
    )
