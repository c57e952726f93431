"""The arguments of `stockade image`."""

import argparse


def megabytes(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"a size is a whole number above 0, not {text!r}")
    return int(text)


def add_actions(image: argparse.ArgumentParser) -> None:
    actions = image.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)

    def action(name: str, summary: str, *, named: bool = False) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if named:
            parser.add_argument("name", metavar="NAME", help="the name that sessions give as `image`")
        return parser

    build = action("build", "Build the default image with more packages.", named=True)
    build.add_argument(
        "recipe", metavar="RECIPE", nargs="?", help="a TOML file; `dev` and `default` need none"
    )
    fetch = action("import", "Import from a registry, an archive or the Docker engine.", named=True)
    fetch.add_argument(
        "source",
        metavar="SOURCE",
        help="docker://HOST/NAME:TAG, docker://HOST/NAME@sha256:..., docker-daemon:NAME:TAG, "
        "docker-archive:FILE, oci-archive:FILE or oci:FOLDER",
    )
    fetch.add_argument("--username", default="", help="the password is asked for, or read from stdin")
    fetch.add_argument("--authfile", help="default: REGISTRY_AUTH_FILE, or the file of `docker login`")
    fetch.add_argument(
        "--insecure", action="store_true", help="allow plain HTTP, or an unverified certificate"
    )
    fetch.add_argument(
        "--max-mb", type=megabytes, default=16384, help="the maximum unpacked size; default: 16384"
    )
    action("ls", "List the images.")
    action("rm", "Remove a name. Sessions that have the image keep it.", named=True)
    collect = action("collect", "Delete the images, agent copies and runsc builds that nothing needs.")
    collect.add_argument(
        "--forget",
        metavar="DATA",
        action="append",
        default=[],
        help="the data folder of an installation that no longer uses the store",
    )
