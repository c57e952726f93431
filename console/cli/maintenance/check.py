"""`stockade check`."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from console.check import report
from console.check.api import Api, Json
from console.check.outcomes import Inconclusive
from console.check.tenants import INTERRUPTS, Tenants, uninterrupted
from console.cli.startup import start_django
from console.common import data_folder
from runtimes.base.durable import read_json
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from sessions.core.errors import Refusal

TOKEN_LIFETIME = timedelta(hours=12)


def run(arguments: Namespace) -> int:
    layout = Layout.from_environment()
    _require_running(layout)
    if data_folder.take_lock(layout, "check") is None:
        raise SetupError(f"Another check is running on {layout.data}.")
    folder = Path(arguments.output)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SetupError(f"{folder} is not a folder that you can write the report to.")
    start_django(layout)
    for number in INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        with _as_operator(layout) as api, _temporary_tenants(api, layout) as tenants:
            found = _check(api, layout, tenants, arguments)
    except (Inconclusive, Refusal) as cause:
        raise SetupError(f"The check could not continue. {cause}") from None
    text = report.as_text(found)
    print(text, end="")
    try:
        (folder / "stockade-check.json").write_text(json.dumps(found, indent=2) + "\n")
        (folder / "stockade-check.txt").write_text(text)
    except OSError as error:
        raise SetupError(f"The report could not be written to {folder}: {error.strerror}.") from None
    _say(f"The report is in {folder / 'stockade-check'}.json and .txt")
    return 0 if found["verdict"] == "pass" else 1


def _say(line: str) -> None:
    # The clean-up must go on after the terminal has closed.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _require_running(layout: Layout) -> None:
    """Also keeps the token from whoever has taken web's port since it stopped."""
    if os.path.exists(layout.data):
        data_folder.claim(layout)
    for name in ("web", "worker", "node"):
        if not os.path.exists(layout.data / f"{name}.lock") or not data_folder.is_locked(layout, name):
            raise SetupError(
                f"No {name} process is running on {layout.data}. Start Stockade, or set STOCKADE_DATA."
            )


@contextmanager
def _as_operator(layout: Layout) -> Iterator[Api]:
    from sessions.people import tokens

    address = read_json(layout.data / "address.json")
    secret = tokens.issue_operator_token("stockade check", datetime.now(UTC) + TOKEN_LIFETIME)
    token = tokens.recognise(secret).token
    assert token
    api = Api(address["STOCKADE_HOST"], int(address["STOCKADE_PORT"]), secret)
    try:
        yield api
    finally:
        # Through web: a revocation here would issue everyone's leases under this shell's settings.
        with uninterrupted(), suppress(Inconclusive):
            api("DELETE", f"/operator-tokens/{token.id}")


@contextmanager
def _temporary_tenants(api: Api, layout: Layout) -> Iterator[Tenants]:
    tenants = Tenants(api, layout.data / "check-tenants-v1.json")
    try:
        tenants.remove_all()
        yield tenants
    finally:
        try:
            tenants.remove_all()
        except Inconclusive as cause:
            _say(f"The next check will remove the tenants {', '.join(tenants.slugs)}. {cause}")


def _check(api: Api, layout: Layout, tenants: Tenants, arguments: Namespace) -> Json:
    from console.check import policy
    from console.check.rounds import ClassCheck, Plan

    started_at = datetime.now(UTC)
    classes = {each["name"]: each for each in api.all("/runtime-classes")}
    images = api.all("/images")
    for name in arguments.classes:
        if name not in classes:
            raise SetupError(f"There is no runtime class {name!r}. Choose from: {', '.join(classes)}.")
    if not any(arguments.image in (image["name"], image["digest"]) for image in images):
        names = ", ".join(image["name"] for image in images)
        raise SetupError(f"There is no image {arguments.image!r}. Choose from: {names}.")
    plan, current_policy = Plan(arguments.image, arguments.skip, arguments.interrupt), policy.describe(api)
    found = [
        ClassCheck(api, layout, tenants, classes[name], plan, _say).run()
        for name in dict.fromkeys(arguments.classes or classes)
    ]
    return report.assemble(
        started_at, current_policy, policy.metadata(current_policy["network"]["private_rules"]), found
    )
