"""The opt-in detectors. Every value is a published test number, or made up to pass its check."""

import base64

import pytest

from broker.scan.personal import OPT_IN_GROUPS
from tests.support.offline import Offline

JWT = ".".join(
    base64.urlsafe_b64encode(part).decode().rstrip("=")
    for part in (b'{"alg":"HS256"}', b'{"a":1}', bytes(32))
)
# The detector, then what it finds, then what only looks like it.
CASES = [
    ("jwt", [JWT], ["eyJub3QiOiJhIGp3dCJ9.abcd.abcdefghijklmnopq"]),
    (
        "credit_card",
        ["4111111111111111", "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005"],
        [
            "4111111111111112",
            "0.4111111111111111",
            "a4111111111111111",
            "1700000000000004",
            "41111111111111110000",
        ],
    ),
    ("iban", ["DE89370400440532013000", "GB82 WEST 1234 5698 7654 32 AND MORE"], ["DE89370400440532013001"]),
    ("email", ["first.last+tag@mail.example.org"], ["git@github.com", "icon@2x.png", "left-pad@1.3.0"]),
    (
        "phone",
        ["+44 20 7946 0958", "+14155552671", "(415) 555-2671"],
        ["+1234567890", "2024-01-15", "123-456-7890"],
    ),
    ("us_ssn", ["536-90-4399", '"ssn": "536904399"'], ["000-12-3456", "536904399", "1-536-90-4399-2"]),
    ("au_tfn", ["TFN 123 456 782"], ["TFN 123 456 783", "123456782"]),
    ("br_cpf", ["390.533.447-05", "cpf=39053344705"], ["390.533.447-06"]),
    ("ca_sin", ["123-456-782", "SIN: 123456782"], ["123-456-783", "cousin 123456782"]),
    ("cn_ric", ["360426199101010071"], ["360426199101010072"]),
    ("de_tax_id", ["Steuer-ID: 36 574 261 809"], ["Steuer-ID: 36 574 261 808"]),
    ("es_dni", ["54362315K", "X2482300W"], ["54362315Z"]),
    ("fr_nir", ["2 95 10 99 126 111 93", "NIR 295109912611193"], ["2 95 10 99 126 111 99"]),
    ("in_aadhaar", ["Aadhaar no. 2341 2341 2346"], ["Aadhaar no. 2341 2341 2347"]),
    ("in_pan", ["ACUPA7085R"], ["ACUXA7085R"]),
    ("it_codice_fiscale", ["RCCMNL83S18D969H"], ["RCCMNL83S18D969A"]),
    ("nl_bsn", ["BSN 1112.22.333"], ["BSN 1112.52.333"]),
    ("pl_pesel", ["PESEL 44051401359"], ["PESEL 44051401358"]),
    ("se_personnummer", ["880320-0016"], ["880320-0018"]),
    ("uk_nhs", ["NHS number: 943 476 5919"], ["NHS number: 943 476 5918"]),
    ("uk_nino", ["AB 12 34 56 C"], ["GB123456A", "QQ123456C"]),
]


def test_all_are_covered():
    assert {case[0] for case in CASES} == OPT_IN_GROUPS["pii"] | {"jwt"}


@pytest.mark.parametrize(("name", "real", "lookalikes"), CASES, ids=[case[0] for case in CASES])
def test_detector(tmp_path, name, real, lookalikes):
    chain = Offline(tmp_path, dlp={"detect": [name]})
    for text in real:
        for body in (
            text.encode(),
            b"a\\n%b, b" % text.encode(),
            base64.b64encode(b"is %b." % text.encode()),
        ):
            (finding,) = chain.send(body=body)["findings"]
            assert (finding["detector"], "fingerprint" in finding) == (name, name == "jwt")
    assert [text for text in lookalikes if chain.finds(body=text.encode())] == []


def test_they_are_off_by_default(tmp_path):
    body = "\n".join(text for _, real, _ in CASES for text in real).encode()
    assert Offline(tmp_path).finds(body=body) == set()
