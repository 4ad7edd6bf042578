import pytest

from callgate_gateway.policy import uris


@pytest.mark.parametrize(
    "uri",
    [
        "file:///manual/../secret",
        "file:///manual/./a",
        "file:///manual/..",
        "file:///manual/%2e%2E/secret",
        "file:///manual/%252e%252e%252fsecret",
        "file:///manual/..%2Fsecret",
        "file:///manual/..\\secret",
        "file:///manual%5C..%5Csecret",
        "file:///manual/..;/secret",
        "file:///manual/..?x",
        "file:///manual/.%09./secret",
        "file:///manual/\uff0e\uff0e/secret",
        "docs://../secret",
        "docs:../secret",
        "docs://page?path=../secret",
        "file:///manual/a%00.md",
        "file:///man\nual/a",
        " file:///manual/a",
        "file:///%25252525252e",
        "file:///" + "a" * 9000,
        "",
    ],
    ids=lambda uri: ascii(uri[:40]),
)
def test_a_uri_that_could_leave_its_folder_is_refused(uri):
    assert uris.fault_in(uri)


@pytest.mark.parametrize(
    "uri", ["file:///a/.hidden", "file:///a/b..c", "git://r/main...dev", "ls://x?dir=.", "file:///100%25", "a:b c"]
)
def test_other_dots_are_harmless(uri):
    assert uris.fault_in(uri) is None


@pytest.mark.parametrize(
    ("pattern", "uri"),
    [
        ("file:///secret/*", "FILE:///secret/a"),
        ("file:///secret/*", "file:///%73ecret/a"),
        ("file:///secret/*", "file:///%2573ecret/a"),
        ("file:///secret/*", "file:///secret%2Fa"),
        ("file:///secret/*", "file:///secret\\a"),
        ("file:///secret/*", "file:////secret//a"),
        ("file:///secret/*", "file:/secret/a"),
        ("file:///secret/*", "file://localhost/secret/a"),
        ("file:///secret/*", "file:///SECRET/a"),
        ("file:///a/key", "file:///a/key?x=1"),
        ("file:///a/key", "file:///a/key#top"),
        ("file:///a/key", "file:///a/key/"),
        ("file:///*.env", "file:///a/.env?.md"),
        ("file:///my%20keys/*", "file:///my keys/a"),
        ("https://hr.example/*", "https://HR.example.:443/pay"),
        ("https://hr.example/*", "https://someone@hr.example/pay"),
        ("db://*/salaries", "db://eu/hr/salaries"),
        ("file:///secret/*", "file:secret/a"),
        ("file:///secret/*", "file://anywhere/secret/a"),
        ("file:///secret/*", "callgate://inner/callgate://docs/file:///secret/a"),
        ("https://hr.example/*", "https:hr.example/pay"),
        ("https://hr.example/*", "https:///someone@hr.example:0443/pay"),
        ("https://hr.example/*", "https://h\u00adr\u3002example/pay"),
        ("https://hr.example/*", "https://hr.example?page=pay"),
        ("https://hr.example/*", "https://hr.example"),
        ("https://b\u00fccher.example/*", "https://xn--bcher-kva.example/a"),
        ("http://10.0.0.1/*", "http://167772161/admin"),
        ("db://hr:5432/*", "db://hr:05432/pay"),
    ],
)
def test_no_spelling_slips_past_a_restriction(pattern, uri):
    assert uris.restricts(pattern, uris.readings(uri))


@pytest.mark.parametrize(
    ("pattern", "uri", "granted"),
    [
        ("*", "anything:at/all?x#y", True),
        ("file:///manual/*", "FILE:///manual/a/b%20c.md?v=2", True),
        ("docs://*", "docs://a/b", True),
        ("https://*.example.com/*", "https://Docs.Example.com/a", True),
        ("find://x?q=*", "find://x?q=tea", True),
        ("file:///a[1]", "file:///a[1]", True),
        ("file:///manual/*", "file:///MANUAL/a", False),
        ("file:///manual/*", "file:///manual-private/a", False),
        ("file:///manual/*.md", "file:///manual/key.pem?.md", False),
        ("file:///manual/*.md", "file:///manual/key.pem#.md", False),
        ("docs://page", "docs://page?as=admin", False),
        ("docs://pag?", "docs://page", False),
        ("https://*.example.com/*", "https://other.test/a.example.com/", False),
        ("https://good.test/*", "https://good.test%2F@other.test/", False),
        ("https://good.test/*", "https://good.test\\@other.test/", False),
    ],
)
def test_a_grant_must_hold_however_the_uri_is_read(pattern, uri, granted):
    assert uris.grants(pattern, uris.readings(uri)) is granted


@pytest.mark.parametrize(
    ("pattern", "template", "some"),
    [
        ("file:///manual/*", "file:///{+path}", True),
        ("users://me/*", "users://{id}/profile{?fields}", True),
        ("users://me/settings/*", "users://{id}/profile", False),
        ("test://static/*", "test://template/{id}", False),
    ],
)
def test_a_pattern_is_about_a_template_if_it_matches_an_expansion(pattern, template, some):
    assert uris.may_match(pattern, uris.readings(uris.shape_of(template))) is some
