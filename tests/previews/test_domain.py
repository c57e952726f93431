"""Which domains previews may have. Nothing here makes a connection."""

import pytest
from django.core.exceptions import ImproperlyConfigured

from console.common.preview_domain import NAME, preview_url
from console.previews.requests import label_of


@pytest.mark.parametrize(
    ("console", "domain", "expected"),
    [
        ("http://127.0.0.1:8000", "", "http://localhost:8000"),
        ("http://[::1]:80", "", "http://localhost"),
        ("http://stockade.localhost:8000", "", "http://localhost:8000"),
        ("http://localhost:8000", "apps.localhost", "http://apps.localhost:8000"),
        ("https://stockade.example.com", "", None),
        ("http://192.0.2.1:8000", "", None),
        ("https://stockade.example.com:8443", "Previews.Example.net", "https://previews.example.net:8443"),
        ("https://stockade.example.com:8443", "example.net:443", "https://example.net"),
        ("http://127.0.0.1:8000", "example.net", "https://example.net"),
        ("https://example.co.uk", "example-previews.co.uk", "https://example-previews.co.uk"),
    ],
)
def test_the_address_of_previews(monkeypatch, console, domain, expected):
    monkeypatch.setenv(NAME, domain)
    assert preview_url(console) == expected


@pytest.mark.parametrize(
    ("console", "domain", "cause"),
    [
        ("stockade.example.com", "previews.example.com", "share cookies"),
        ("stockade.example.com.", "example.com", "share cookies"),
        ("example.com", "a.b.example.com:8443", "share cookies"),
        ("stockade.example.co.uk", "previews.example.co.uk", "share cookies"),
        ("stockade.corp.internal", "previews.corp.internal", "share cookies"),
        ("stockade", "previews.stockade", "share cookies"),
        ("stockade.github.io", "github.io", "share cookies"),
        ("bücher.example", "previews.xn--bcher-kva.example", "share cookies"),
        *(
            ("stockade.example.com", wrong, "must look like")
            for wrong in (
                "*.example.net",
                "https://example.net",
                "192.0.2.1",
                "example.net:70000",
                "a." * 110 + "net",
            )
        ),
    ],
)
def test_a_domain_is_refused(monkeypatch, console, domain, cause):
    monkeypatch.setenv(NAME, domain)
    with pytest.raises(ImproperlyConfigured, match=f"{NAME}.*{cause}"):
        preview_url(f"https://{console}")


def test_every_host_under_the_domain_but_the_consoles_is_a_previews(settings):
    settings.PREVIEW_URL, settings.ALLOWED_HOSTS = (
        "http://localhost:8000",
        ["stockade.localhost", "localhost"],
    )
    hosts = ("A.b.LocalHost.:1", "stockade.localhost:8000", "localhost", "notlocalhost", "[::1]:8000")
    assert list(map(label_of, hosts)) == ["a.b", None, None, None, None]
    settings.PREVIEW_URL = "https://example.net"
    assert list(map(label_of, ("a.example.net", "example.net", "a.localhost"))) == ["a", "", None]
