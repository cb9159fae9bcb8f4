import pytest

from broker.policy.overrides import OverrideSearch, syntax_of

FORM, JSON, MULTIPART = (
    b"application/x-www-form-urlencoded",
    b"application/vnd.api+json",
    b"Multipart/form-data; boundary=b",
)
PART = b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n--b--\r\n"
ANY = {"GET", "PUT", "PATCH", "DELETE"}
CASES = {
    "first in a form": (FORM, b"_method=put&a=1", {"PUT"}),
    "last in a body of no type": (b"", b"a=1&_method=DELETE", {"DELETE"}),
    "twice": (FORM, b"_method=put&_method=delete", {"PUT", "DELETE"}),
    "as PHP reads a name": (FORM, b"a=1&+.m%65thod=DELETE", {"DELETE"}),
    "an escaped value": (FORM, b"_method=%44ELETE", ANY),
    "a longer name": (FORM, b"payment_method=card&_methods=x", set()),
    "in JSON": (JSON, b'{"\\u005fmethod" : "patch"}', {"PATCH"}),
    "far from its value": (JSON, b'{"_method"' + b" " * 999 + b': "put"}', ANY),
    "as a value in JSON": (JSON, b'{"name": "_method", "list": ["_method"]}', set()),
    "in a part": (MULTIPART, PART % (b'name="_method"', b"DELETE"), {"DELETE"}),
    "in an unusual part": (MULTIPART, PART % (b"name=_method; a=b", b"put"), ANY),
    "far into a part's head": (MULTIPART, PART % (b" " * 999 + b'name="_method"', b"put"), {"PUT"}),
    "in a file": (MULTIPART, PART % (b'name="_methods"', b'<input name="_method" value="delete">'), set()),
}  # fmt: skip


@pytest.mark.parametrize("size", [1, 7, 300, 9999])
@pytest.mark.parametrize("name", CASES)
def test_however_the_body_is_cut(name, size):
    content_type, body, expected = CASES[name]
    for padded in (body, b"x" * 700 + b"&" + body, body + b"&" + b"x" * 700):
        search, found = OverrideSearch(syntax_of(content_type)), set()
        for offset in range(0, len(padded), size):
            found |= search.feed(padded[offset : offset + size])
        assert found | search.feed(b"", last=True) == expected


def test_other_bodies_have_no_fields():
    assert syntax_of(b"text/plain") is None
