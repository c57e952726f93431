"""The package sources that this machine's own pip, npm and apt use, found by asking them."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from runtimes.base.hosts import Destination
from runtimes.base.mirror_urls import Mirror, numbered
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
    # Points a sandbox's tools at the same places, by URLs with placeholders.
    env: dict[str, str]
    with_secrets: list[Mirror] = field(default_factory=list)


def _output_of(*argv: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        # Not from the current folder, whose own settings files would count.
        return subprocess.run(argv, capture_output=True, text=True, timeout=30, cwd="/", check=True).stdout
    return ""


def _is_usable(url: str) -> bool:
    # A password with a bare slash ends the host early, and would pass for part of the path.
    if not re.fullmatch(r"https?://[!-~]+", url) or re.search(r"//[^/]*:[^/]*/.*@[^/]*\.", url):
        return False
    with suppress(ValueError):
        return bool(Mirror("", url).destination)
    return False


def _named(tool: str, text: str) -> list[Mirror]:
    return numbered(tool, filter(_is_usable, text.split()))


def _npm_url() -> str:
    # npm masks whatever looks like a token in all that it prints, but gives a script the true value.
    script = 'echo "${npm_config_registry:-$NPM_CONFIG_REGISTRY}"'
    # The notifier would connect.
    options = ("--offline", "--no-update-notifier")
    configured = _output_of("npm", "exec", *options, "--call", script).strip()
    return configured or _output_of("npm", "config", "get", "registry", *options)


def _apt_mirrors() -> tuple[list[Mirror], list[str]]:
    """With the lines of a sandbox's sources.list."""
    with suppress(OSError, SetupError):
        sources = apt_sources.host_sources()
        found = apt_sources.mirrors_of(sources)
        usable = [each for each in found if _is_usable(each.url)]
        shown = apt_sources.for_guests(sources, apt_sources.Distribution.of_host()) if usable == found else []
        return usable, [source.line() for source in shown]
    return [], []


def of_tools(
    pip_urls: str,
    npm_url: str,
    file_hosts: str = "",
    apt: Sequence[Mirror] = (),
    apt_lines: Sequence[str] = (),
) -> Mirrors:
    pip, npm = _named("pip", pip_urls), _named("npm", npm_url)
    env: dict[str, str] = {}
    if pip:
        env |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), pip[0].guest_url)
    if pip[1:]:
        env |= dict.fromkeys(
            ("PIP_EXTRA_INDEX_URL", "UV_INDEX"), " ".join(each.guest_url for each in pip[1:])
        )
    # Otherwise pip would pass over them.
    if plain := [each.authority for each in pip if not each.tls]:
        env["PIP_TRUSTED_HOST"] = " ".join(plain)
    if npm:
        env["NPM_CONFIG_REGISTRY"] = npm[0].guest_url
    # For the image's wrapper of apt.
    if apt_lines:
        env["STOCKADE_APT_SOURCES"] = "|".join(apt_lines)
    found = [*pip, *_named("files", file_hosts), *npm, *apt]
    destinations = list(dict.fromkeys(each.destination for each in found))
    return Mirrors(destinations, env, [each for each in found if each.secrets])


def discover() -> Mirrors:
    pythons = filter(None, (sys.executable, shutil.which("python3"), "/usr/bin/python3"))
    indexes, _, file_hosts = next(
        filter(None, (_output_of(python, "-c", _PIP_QUERY) for python in pythons)), ""
    ).partition("\n")
    return of_tools(indexes, _npm_url(), file_hosts, *_apt_mirrors())
