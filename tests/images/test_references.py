import random
import re

import pytest

from runtimes.base.image_references import parse

PIN = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("source", "registry", "repository", "version"),
    [
        ("registry.example.com/team/tools:1.4", "registry.example.com:443", "team/tools", "1.4"),
        ("Registry.example.com:5000/tools", "registry.example.com:5000", "tools", "latest"),
        (f"[2001:db8::1]:5000/a__b/c-d:1@{PIN}", "[2001:db8::1]:5000", "a__b/c-d", PIN),
    ],
)
def test_a_source_has_a_registry_a_repository_and_a_version(source, registry, repository, version):
    found = parse(f"docker://{source}")
    assert (str(found.registry), *found[1:]) == (registry, repository, version)


@pytest.mark.parametrize(
    "source",
    [
        *("oci:/var/lib", "docker-daemon:tools:1", "docker-archive:a.tar", "example.com/tools", "docker://"),
        *("docker://python:3.12", "docker://team/tools"),
        *("docker://me:hunter2@example.com/a", "docker://example.com/../a", "docker://example.com/a?b"),
        *(
            "docker://example.com/a@sha256:00",
            "docker://example.com/a\n",
            "docker://example.com/" + "a" * 600,
        ),
    ],
)
def test_any_other_source_is_refused_and_not_repeated(source):
    with pytest.raises(ValueError, match="must be docker://") as refusal:
        parse(source)
    assert "hunter2" not in str(refusal.value)


def test_whatever_is_accepted_is_safe_in_a_url():
    chooser, accepted = random.Random(17), 0
    pieces = [*"aaab0/./:@_-? #%\né", "example.com/", "..", PIN]
    for _ in range(5000):
        try:
            found = parse("docker://example.com/" + "".join(chooser.choices(pieces, k=chooser.randint(1, 6))))
        except ValueError:
            continue
        accepted += 1
        path = f"{found.repository}/{found.version}"
        assert re.fullmatch(r"[\w.:/-]+", path, re.ASCII)
        assert not {"", ".", ".."} & set(path.split("/"))
    assert accepted > 100
