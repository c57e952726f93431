"""`stockade artifacts`. It decides nothing: reviews are made where the files can be seen."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from stockade import Client, NotApproved
from stockade.cli.common import Failure, print_json, print_table, warn, with_client
from stockade.cli.local_paths import inside


@with_client()
def artifacts(client: Client, arguments: Namespace) -> int:
    session = client.session(arguments.session) if arguments.session else None
    if session is None and (arguments.publish or arguments.download):
        raise Failure("Name the session.")
    if session and arguments.publish:
        for each in session.publish().skipped:
            warn(f"Left out {each['path']}: {each['reason'].replace('_', ' ')}.")
    scope = session.id if session else None
    pending = client.artifacts(session=scope, state="pending") if arguments.wait else []
    if pending:
        warn(f"Waiting for {len(pending)} to be reviewed in the console at {client.url}")
    approved = 0
    for artifact in pending:
        with suppress(NotApproved):
            approved += bool(client.wait_for_approval(artifact))
    if arguments.download:
        # They come newest first, and the newest of each path is to win.
        newest = {each.path: each for each in reversed(client.artifacts(session=scope, state="approved"))}
        for path, artifact in newest.items():
            (target := inside(Path(arguments.download), path)).parent.mkdir(parents=True, exist_ok=True)
            client.download_artifact(artifact, target)
    found = client.artifacts(session=scope, state=arguments.state)
    if arguments.json:
        print_json([each.fields for each in found])
    else:
        rows = [(each.id, each.state, each.size, len(each.findings), each.path) for each in found]
        print_table(("ID", "STATE", "BYTES", "FINDINGS", "PATH"), rows)
    return int(approved < len(pending))
