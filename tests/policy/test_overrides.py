import pytest

from broker.policy.overrides import FieldSearch, JsonSearch, is_json, syntaxes_of

FORM, MULTIPART = b"application/x-www-form-urlencoded", b"Multipart/form-data; boundary=b"
PART = b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n--b--\r\n"
ANY = {"GET", "PUT", "PATCH", "DELETE"}
CASES = {
    "first in a form": (FORM, b"_method=put&a=1", {"PUT"}),
    "last in a body of no type": (b"", b"a=1&_method=DELETE", {"DELETE"}),
    "twice": (FORM, b"_method=put&_method=delete", {"PUT", "DELETE"}),
    "as PHP reads a name": (FORM, b"a=1&+.m%65thod=DELETE", {"DELETE"}),
    "an escaped value": (FORM, b"_method=%44ELETE", ANY),
    "a longer name": (FORM, b"payment_method=card&_methods=x", set()),
    "cut at a NUL": (FORM, b"_method%00x=put", ANY),
    "in brackets": (FORM, b"[_method]=put", {"PUT"}),
    "after long padding": (FORM, b"%20" * 999 + b"_method=put", {"PUT"}),
    "before many brackets": (FORM, b"_method" + b"]" * 999 + b"=put", ANY),
    "indented in a value": (FORM, b"code=" + b"+" * 16 + b"_method=put", set()),
    "no method's name": (FORM, b"_method=card", set()),
    "a type that mentions JSON": (FORM + b"; x=/json", b"_method=put", {"PUT"}),
    "parts with no boundary": (b"multipart/form-data", b"_method=put", {"PUT"}),
    "in a part": (MULTIPART, PART % (b'name="_method"', b"DELETE"), {"DELETE"}),
    "in an unusual part": (MULTIPART, PART % (b"name=_method; a=b", b"put"), ANY),
    "far into a part's head": (MULTIPART, PART % (b" " * 999 + b'name="_method"', b"put"), {"PUT"}),
    "far into a part's name": (MULTIPART, PART % (b'name="' + b" " * 999 + b'_method"', b"put"), {"PUT"}),
    "in a file": (MULTIPART, PART % (b'name="_methods"', b'<input name="_method" value="delete">'), set()),
}  # fmt: skip
IN_JSON = {
    "escaped": (b'{"\\u005fmethod" : "patch"}', {"PATCH"}),
    "far from its value": (b'{"_method"' + b" " * 999 + b': "put"}', {"PUT"}),
    "the last of two": (b'{"_method": "put", "_method": "delete"}', {"DELETE"}),
    "as a value": (b'{"name": "_method", "list": ["_method"]}', set()),
    "nested": (b'{"input": {"_method": "DELETE"}}', set()),
    "in a list": (b' [{"_method": "DELETE"}]', set()),
    "not a word": (b'{"_method": ["delete"]}', ANY),
    "malformed": (b'{"_method": "delete",}', ANY),
    "too deep": (b'{"a": ' + b"[" * 50_000 + b"]" * 50_000 + b', "_method": "delete"}', ANY),
}


def methods_in(search, body, size):
    found = [search.feed(body[offset : offset + size]) for offset in range(0, len(body), size)]
    return search.feed(b"", last=True).union(*found)


@pytest.mark.parametrize("size", [1, 7, 300, 9999])
@pytest.mark.parametrize("name", CASES)
def test_however_the_body_is_cut(name, size):
    content_type, body, expected = CASES[name]
    for padded in (body, b"x" * 1700 + b"&" + body, body + b"&" + b"x" * 1700):
        found = [methods_in(FieldSearch(syntax), padded, size) for syntax in syntaxes_of(content_type)]
        assert set().union(*found) == expected


@pytest.mark.parametrize("size", [3, 9999])
@pytest.mark.parametrize(("body", "expected"), IN_JSON.values(), ids=IN_JSON)
def test_only_a_key_at_the_top_of_json_counts(body, expected, size):
    assert methods_in(JsonSearch(lambda: body), body, size) == expected


def test_json_too_large_to_parse_may_ask_for_anything():
    assert methods_in(JsonSearch(lambda: None), b'{"a": {"_method": 1}}', 99) == ANY


def test_which_bodies_have_fields():
    assert not syntaxes_of(b"text/plain")
    assert is_json(b"application/vnd.api+JSON") and not is_json(b"application/x-ndjson")
