"""Building an image without root: in a user namespace, into a tar."""

import getpass
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtimes.base.tools import Progress, SetupError, find_tool, run_tool
from runtimes.images import additions, default_image, layers, provisioning
from runtimes.images.apt_sources import Distribution, errors_without_tokens, for_guests, host_sources
from runtimes.images.private_apt import connection_settings, write_sources
from runtimes.images.recipes import Recipe
from runtimes.images.tree import Tree

IMPORT_ADVICE = (
    "Import an image instead. As the default, take one with glibc and Python 3.11 or later:\n"
    "  docker pull python:3.12\n"
    "  stockade image --runtime docker import default docker-daemon:python:3.12"
)


def why_unavailable() -> str | None:
    """Why this user cannot build an image here, or None."""
    if not all(map(find_tool, ("apt-get", "mmdebstrap", "newuidmap"))):
        return "Without root, building an image needs Debian or Ubuntu with mmdebstrap and uidmap."
    with suppress(OSError, KeyError):
        owners = {line.partition(":")[0] for line in Path("/etc/subuid").read_text().splitlines()}
        if owners & {getpass.getuser(), str(os.geteuid())}:
            return None
    return "Without root, building an image needs a range for this user in /etc/subuid and /etc/subgid."


@contextmanager
def built(scratch: Path, progress: Progress, recipe: Recipe) -> Iterator[Tree]:
    if why := why_unavailable():
        raise SetupError(f"{why} {IMPORT_ADVICE}")
    sources, distribution = host_sources(), Distribution.of_host()
    progress(f"Building an image from {sources[0].suite}; this takes a minute or more")
    write_sources(scratch / "host.list", sources)
    (scratch / "apt.conf").write_text(connection_settings())
    compile_python = shlex.quote(default_image.COMPILE_STANDARD_LIBRARY)
    options = [
        *("--mode=unshare", "--variant=minbase", "--format=tar"),
        "--include=" + ",".join(default_image.packages(distribution, recipe.packages)),
        # The namespace's root cannot enter the store, so it is handed the file.
        f"--setup-hook=upload {shlex.quote(str(scratch / 'apt.conf'))} /etc/apt/apt.conf.d/99mmdebstrap",
        *(
            f'--customize-hook=chroot "$1" /usr/bin/{python} -I -c {compile_python}'
            for python in default_image.pythons(distribution)
        ),
        *additions.fetch(recipe, scratch, progress),
    ]
    try:
        with errors_without_tokens(sources):
            run_tool(
                ["mmdebstrap", *options, sources[0].suite, scratch / "built.tar", scratch / "host.list"],
                purpose="build the image in a user namespace",
                cwd=Path("/"),
                on_line=default_image.progress_reporter(progress),
            )
    except SetupError as error:
        raise SetupError(f"{error}\n{IMPORT_ADVICE}") from error
    with layers.unpacked([scratch / "built.tar"], scratch) as tree:
        tree.remove_files(default_image.TRACES)
        for path, text, mode in default_image.files(for_guests(sources, distribution)):
            tree.write(path, text, mode)
        provisioning.provision(tree, [], progress)
        yield tree
