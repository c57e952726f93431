import gzip
import html
import json
import random
import string
import zlib
from urllib.parse import quote, quote_plus

import pytest

from runtimes.gateway.content_coding import Decoder
from runtimes.gateway.pipes import READ_BYTES
from runtimes.gateway.redaction import Pattern, Redactor, Unredactable, redact


def in_json(text):
    return json.dumps(text)[1:-1]


def each_symbol(form):
    return lambda text: "".join(c if c.isalnum() else form.format(ord(c)) for c in text)


ESCAPERS = [
    str,
    in_json,
    quote,
    quote_plus,
    html.escape,
    each_symbol("%{:02x}"),
    each_symbol("\\u{:04X}"),
    each_symbol("&#{};"),
    each_symbol("&#x{:x};"),
    lambda text: in_json(text).replace("/", "\\/"),
    lambda text: in_json(in_json(text)),
    lambda text: html.escape(in_json(text)),
    lambda text: html.escape(html.escape(text)),
    lambda text: quote(quote(text, safe="")),
    lambda text: quote(in_json(text)),
]


def streamed(rng, data, patterns, **options):
    redactor, output, at = Redactor(lambda: patterns, **options), b"", 0
    while at < len(data):
        size = rng.choice([0, 1, 1, 2, 7, 60])
        output += redactor.feed(data[at : at + size], more_soon=rng.random() < 0.5)
        at += size
    return output + redactor.feed(b"", last=True)


@pytest.mark.parametrize("escape", ESCAPERS)
def test_an_escaped_secret_is_replaced_wherever_the_stream_is_split(escape):
    rng = random.Random(ESCAPERS.index(escape))
    for _ in range(60):
        secret = "".join(rng.choices(string.ascii_letters + string.punctuation + " é", k=rng.randint(8, 40)))
        filler = [f"\n{secret[: rng.randrange(len(secret))]}\n".encode() + rng.randbytes(99) + b"\n"] * 3
        data, patterns = escape(secret).encode().join(filler), [Pattern(secret.encode(), b"X")]
        assert streamed(rng, data, patterns) == b"X".join(filler), secret
        fitted = b"X".ljust(len(escape(secret).encode()), b"*")
        assert streamed(rng, data, patterns, keep_length=True) == fitted.join(filler), secret


def test_any_split_gives_the_same_output_when_secrets_overlap():
    rng, changed = random.Random(1), 0
    for _ in range(500):
        secrets = ["".join(rng.choices("a25%\\&", k=rng.randint(2, 9))) for _ in range(3)]
        patterns = [Pattern(secret.encode(), b"<%d>" % index) for index, secret in enumerate(secrets)]
        parts = [rng.choice(ESCAPERS)(rng.choice(secrets))[: rng.randrange(30)] for _ in range(6)]
        data = "".join(parts).encode()
        whole = redact(data, patterns)
        assert streamed(rng, data, patterns) == whole, (secrets, data)
        assert not any(secret.encode() in part for secret in secrets for part in whole.split(b"<"))
        changed += whole != data
    assert changed > 400


def test_only_a_tail_that_could_begin_a_secret_is_held():
    patterns = [Pattern(b"top/secret=", b"X")]
    redactor = Redactor(lambda: patterns)
    pieces = [b"data: top\n\n", b"a top%2", b"Fsec", b"ond top/secret=", b"to"]
    assert [redactor.feed(piece) for piece in pieces] == [
        b"data: top\n\n",
        b"a ",
        b"",
        b"top%2Fsecond X",
        b"",
    ]
    assert redactor.feed(b"", last=True) == b"to"


def test_where_the_output_stops_does_not_confirm_a_guess():
    patterns = [Pattern(b"top/secret=", b"X")]
    for before in (b"", b"line\n", b"." * 999):
        guesses = (b"top/se", b"top/sx", b"......")
        assert len({Redactor(lambda: patterns).feed(before + each, more_soon=True) for each in guesses}) == 1
    assert Redactor(lambda: patterns).feed(b"data: top\n\n", more_soon=True) == b"data: top\n\n"


def test_the_longest_secret_is_found_and_a_quadratic_search_is_refused():
    rng = random.Random(2)
    secret = "".join(rng.choices(string.ascii_letters + "+/", k=16 * 1024))
    assert redact(f"a {quote(secret)} b".encode(), [Pattern(secret.encode(), b"X")]) == b"a X b"
    with pytest.raises(Unredactable):
        redact(b"a!" * 10_000, [Pattern(b"a!" * 8000 + b"b", b"X")])


@pytest.mark.parametrize("secret", ["/a/b/c/d", "!@#$%^&*", "пароль-ключ"])
def test_a_secret_with_few_letters_is_found_at_any_distance_from_a_near_miss(secret):
    patterns = [Pattern(secret.encode(), b"X")]
    for form in (secret, quote(secret), in_json(secret), secret.encode().decode("latin-1")):
        for distance in range(990, 1060):
            before = secret[:-1].encode() + b" " * distance
            assert redact(before + form.encode(), patterns) == before + b"X"


def test_a_compressed_body_decodes_the_same_wherever_it_is_split():
    rng = random.Random(3)
    for _ in range(60):
        text = bytes(rng.choice([0, READ_BYTES, 2 * READ_BYTES + 1])) + rng.randbytes(rng.choice([0, 99]))
        coding, data = rng.choice(
            [
                (b"gzip", gzip.compress(text[:5], 1) + gzip.compress(text[5:], 1) + bytes(9)),
                (b"deflate", zlib.compress(text, 1)),
                (b"deflate", zlib.compress(text, 1, wbits=-15)),
            ]
        )
        decoder, cuts = Decoder(coding), sorted(rng.choices(range(len(data)), k=rng.randrange(20)))
        parts = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces = [piece for part in parts for piece in decoder.decode(part)]
        assert (b"".join(pieces) == text, decoder.truncated) == (True, False)
        assert max(map(len, pieces)) <= READ_BYTES
