"""The matcher of methods and paths, as pure functions."""

import asyncio
import posixpath
import random
import re
from contextlib import suppress
from urllib.parse import unquote

import pytest

from runtimes.base.hosts import Destination
from runtimes.base.request_rules import RequestLine, literal_pattern, normal_methods, normal_paths
from runtimes.gateway import form_overrides
from runtimes.protocol.leases import Denied, Lease, Rule


def line(target, method="GET", **headers):
    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    return RequestLine.of(method.encode(), target.encode(), fields)


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("/", ["/", "/?a=/b"], ["/a"]),
        ("/a/b", ["/a/b", "/a/b/", "/%61/b", "/a/b?c=../d"], ["/a", "/a/bc", "/a/b/c", "/A/b"]),
        ("/a/*", ["/a/b", "/a/b/", "/a/100%25", "/a/b..c"], ["/a", "/a/", "/a/b/c"]),
        ("/a/**", ["/a", "/a/", "/a/b/c"], ["/", "/ab"]),
        ("/**/z", ["/z", "/z/y/z"], ["/z/y"]),
        ("/é/%2A", ["/%C3%A9/*"], ["/%C3%A9/a"]),
    ],
)
def test_what_a_pattern_matches(pattern, matching, others):
    paths = normal_paths([pattern])
    assert [each for each in matching + others if line(each).within([], paths)] == matching


def test_an_ambiguous_path_is_refused_only_where_paths_are_set():
    for path in (
        *(
            "/a/../b",
            "/a/%2e%2E/b",
            "/a/./b",
            "/a/..%20/b",
            "/a/..;/b",
            "/a;b",
            "/a%3bb",
            "//a",
            "/a//",
            "//",
        ),
        *(
            "/a%2fb",
            "/a%2Fb",
            "/a%5cb",
            "/a\\b",
            "/a%252fb",
            "/%25u002e",
            "/%u002e",
            "/a%",
            "/%c0%af",
            "/a%00",
        ),
        *("/%EF%BC%8E%EF%BC%8E", "/a#b", "/a%3fb", "*", "/a" * 5000),
    ):
        assert not line(path).within([], ["/**"]), path
        assert line(path).within(["GET"], []), path


def test_an_override_is_refused_by_any_limit():
    headers = (
        "X-HTTP-Method-Override",
        "x_http_method",
        "X-Method-Override",
        "X-Original-URL",
        "X-Rewrite-Url",
    )
    queries = (
        "_method=PUT",
        "a=1&%5Fmethod=PUT",
        "a;_METHOD=PUT",
        ".method=PUT",
        "_method[]=a",
        "$httpMethod=a",
    )
    for request in [line("/", **{name: "x"}) for name in headers] + [line(f"/?{each}") for each in queries]:
        assert request.within([], [])
        assert not request.within(["GET"], [])
        assert not request.within([], ["/**"])
    assert line("/?payment_method=card&a=_method").within(["GET"], ["/"])


def test_a_websocket_is_a_method_of_its_own():
    assert not line("/", Upgrade="websocket").within(["GET", "POST"], [])
    assert line("/", Upgrade="websocket").within(["WEBSOCKET"], ["/"])
    assert not line("/", "POST", Upgrade="websocket").within(["POST"], [])
    assert not line("/", "WEBSOCKET").within(["WEBSOCKET"], [])


def test_fields_are_checked():
    assert normal_methods(["post", " GET", "GET"]) == ["GET", "POST"]
    for method in ("GTE", "", "CONNECT", "*"):
        with pytest.raises(ValueError, match="not one of"):
            normal_methods([method])
    for path, cause in {
        "a": "no slash",
        "": "no slash",
        "/a*": "star within",
        "/a?b=1": "no query",
        "/a/../b": "segment",
        "/\ud800": "UTF-8",
        "/a" * 33: "at most",
    }.items():
        with pytest.raises(ValueError, match=cause):
            normal_paths([path])


def test_it_agrees_with_a_regular_expression():
    rng, matches = random.Random(1), 0
    for _ in range(1500):
        parts = rng.choices(["a", "b", "*", "**"], k=rng.randrange(6))
        path = "".join(f"/{each}" for each in rng.choices(["a", "b", "ab"], k=rng.randrange(7)))
        expression = "".join({"*": "/[^/]+", "**": "(/[^/]+)*"}.get(part, f"/{part}") for part in parts)
        expected = bool(re.fullmatch(expression, path))
        assert line(path or "/").within([], ["/" + "/".join(parts)]) == expected, (parts, path)
        matches += expected
    assert matches > 150


def test_no_reading_of_a_permitted_path_leaves_its_folder():
    readings = (
        unquote,
        lambda path: path.replace("\\", "/"),
        lambda path: re.sub(";[^/]*", "", path),
        lambda path: re.split("[?#\0]", path)[0],
    )
    pieces = ["/", "/", "/", ".", "..", "a", "b", "%2e", "%2f", "%5c", "\\", ";", "%25", "2e", "%3f", "%00"]
    rng, permitted = random.Random(2), 0
    for _ in range(5000):
        path = read = "/a/" + "".join(rng.choices(pieces, k=rng.randrange(7)))
        if line(path).within([], ["/a/**"]):
            permitted += 1
            for reading in rng.choices(readings, k=6):
                read = reading(read)
            assert f"{posixpath.normpath(read)}/".startswith("/a/"), path
    assert permitted > 500


def test_a_literal_pattern_matches_its_path_alone():
    rng, made = random.Random(3), 0
    for _ in range(1000):
        path, other = ("/" + "/".join(rng.choices(["a", "*", "**", "a*", ".."], k=2)) for _ in range(2))
        with suppress(ValueError):
            paths = [literal_pattern(path)]
            assert line(path).within([], paths)
            assert line(other).within([], paths) == (other == path)
            made += 1
    assert made > 300


def test_many_wildcards_do_not_backtrack():
    """With backtracking this would not end."""
    assert not line("/a" * 4000).within([], normal_paths(["/**/a" * 15 + "/b"]))


def passes_on(kind, body, size):
    """What the server gets of a body that arrives in pieces of this size, or None if all of it."""

    async def pieces():
        for start in range(0, len(body), size):
            yield body[start : start + size]

    async def read():
        received = b""
        try:
            async for data in form_overrides.guard([(b"Content-Type", kind)], pieces(), Denied("", "")):
                received += data
        except Denied:
            return received
        assert received == body
        return None

    return asyncio.run(read())


@pytest.mark.parametrize("size", [1, 7, 9999])
def test_an_override_in_a_body_is_stopped_before_its_value(size):
    form, multipart = b"application/x-www-form-urlencoded", b"multipart/form-data; boundary=b"
    for kind, body in [
        (form, b"_method=PUT"),
        (b"", b"a=1&%5F%6dethod=PUT"),
        (multipart, b"Content-Disposition: form-data;" + b" " * 600 + b'name="_method"\r\n\r\nPUT'),
        (b"application/json", b'{"a": 1, "\\u005fmethod" : "PUT"}'),
    ]:
        assert b"PUT" not in passes_on(kind, body, size)
    for kind, body in [
        (form, b"payment_method=card&a=_method&code=x+_method%3D1"),
        (multipart, b'\r\n\r\n<input name="_method">'),
        (b"application/json", b'{"prompt": "{\\"_method\\": 1}"}'),
        (b"application/octet-stream", b"_method=PUT"),
    ]:
        assert passes_on(kind, body, size) is None


def test_only_a_rule_that_permits_a_request_lends_it_a_private_address():
    to = Destination("a.example.com", 443)

    def lease(*rules):
        return Lease(1, 1, 0, rules=[Rule(to.host, None, private, methods) for private, methods in rules])

    mixed = lease((True, ["GET"]), (False, []))
    assert mixed.inspects(to)
    assert [mixed.admit_request(to, line("/", method)) for method in ("GET", "PUT")] == [True, False]
    assert not lease((True, []), (False, ["GET"])).inspects(to)
    assert not lease((False, []), (False, ["GET"])).inspects(to)
    with pytest.raises(Denied, match="closest rule"):
        lease((True, ["GET"]), (False, ["POST"])).admit_request(to, line("/", "PUT"))
