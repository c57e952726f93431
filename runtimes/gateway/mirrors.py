"""The package sources that this machine's own pip, npm and apt use, found by asking them."""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.base.tools import SetupError
from runtimes.images import apt_sources

# pip's settings, and for its default index the second host, which serves the files.
_PIP_QUERY = """
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options = create_command("install").parse_args([])[0]
print(options.index_url, *options.extra_index_urls)
if any(url.startswith(PyPI.url) for url in (options.index_url, *options.extra_index_urls)):
    print("https://" + PyPI.file_storage_domain)
"""


@dataclass(frozen=True)
class Mirrors:
    destinations: list[Destination]
    # Points a sandbox's tools at the same places. apt's are in the image already.
    env: dict[str, str]


def _output_of(*argv: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        # Not from the current folder, whose own settings files would count.
        return subprocess.run(argv, capture_output=True, text=True, timeout=30, cwd="/", check=True).stdout
    return ""


def _destination(url: str) -> Destination:
    parts = urlsplit(url)
    return hosts.destination(parts.netloc, 443 if parts.scheme == "https" else 80)


def _web_urls(text: str) -> list[str]:
    """Without any user name and password, which are the host's secrets."""
    urls = []
    for word in text.split():
        url = re.sub(r"//[^/]*@", "//", word, count=1)
        # A password with a bare slash ends the host early, and would pass for part of the path.
        if url.startswith(("http://", "https://")) and not re.search(r"//[^/]*:[^/]*/.*@[^/]*\.", url):
            with suppress(ValueError):
                _destination(url)
                urls.append(url)
    return urls


def _npm_urls() -> list[str]:
    # `npm config get` refuses a URL with a password, which the listing masks. The notifier would connect.
    listing = _output_of("npm", "config", "list", "--long", "--no-update-notifier")
    return _web_urls(" ".join(re.findall(r'^registry = "(.*)"', listing, re.MULTILINE)))


def _apt_urls() -> list[str]:
    with suppress(OSError, SetupError):
        sources = apt_sources.for_guests(apt_sources.host_sources(), apt_sources.Distribution.of_host())
        return _web_urls(" ".join(source.uri for source in sources))
    return []


def discover() -> Mirrors:
    pythons = filter(None, (sys.executable, shutil.which("python3"), "/usr/bin/python3"))
    indexes, _, file_hosts = next(
        filter(None, (_output_of(python, "-c", _PIP_QUERY) for python in pythons)), ""
    ).partition("\n")
    pip, npm = _web_urls(indexes), _npm_urls()
    env: dict[str, str] = {}
    if pip:
        env |= {"PIP_INDEX_URL": pip[0], "UV_DEFAULT_INDEX": pip[0]}
    if pip[1:]:
        env |= dict.fromkeys(("PIP_EXTRA_INDEX_URL", "UV_INDEX"), " ".join(pip[1:]))
    # Otherwise pip would pass over them.
    if plain := [urlsplit(url).netloc for url in pip if url.startswith("http://")]:
        env["PIP_TRUSTED_HOST"] = " ".join(plain)
    # npm masks a part of the path that looks like a token, and what is left leads nowhere.
    if npm and "***" not in npm[0]:
        env["NPM_CONFIG_REGISTRY"] = npm[0]
    found = map(_destination, (*pip, *_web_urls(file_hosts), *npm, *_apt_urls()))
    return Mirrors(list(dict.fromkeys(found)), env)
