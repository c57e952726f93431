"""`stockade images`: a tenant's own. The operator's `stockade image` works on the host's store."""

from argparse import Namespace

from stockade import Client
from stockade.cli.common import print_json, print_table, warn, with_client


@with_client()
def ls(client: Client, arguments: Namespace) -> None:
    found = client.images()
    if arguments.json:
        print_json([each.fields for each in found])
        return
    rows = [
        (
            each.name,
            "revoked" if each.revoked else each.state,
            each.tenant or "-",
            f"{each.size_bytes / 2**20:.0f} MB",
            each.source or "-",
        )
        for each in found
    ]
    print_table(("NAME", "STATE", "TENANT", "SIZE", "SOURCE"), rows)


@with_client()
def import_image(client: Client, arguments: Namespace) -> None:
    image = client.start_import(arguments.name, arguments.source, credential=arguments.credential)
    try:
        image = image if arguments.detach else client.wait_for_import(image)
    except KeyboardInterrupt:
        warn(f"The import goes on. To stop it: stockade images rm {image.id}")
        raise
    if arguments.json:
        print_json(image.fields)
    else:
        print(f"{image.name}: {image.state}")


@with_client()
def rm(client: Client, arguments: Namespace) -> None:
    client.delete_image(arguments.image)
