"""`stockade code`."""

import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from stockade import Client, ExecutionInfo, NotFound, StockadeError
from stockade.cli.common import Failure, label, print_json, warn, with_client
from stockade.cli.run import FAILED, NOT_CANCELLED, exit_code, show_output


@with_client(failed=FAILED)
def code(client: Client, arguments: Namespace) -> int:
    source, session = _source(arguments), client.session(arguments.session)
    folder = Path(arguments.charts or ".")
    # Now, so that a wrong folder does not cost a run.
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.restart:
        with suppress(NotFound):
            session.delete_kernel(arguments.kernel)
    execution = session.start_code(source, kernel=arguments.kernel, timeout_seconds=arguments.timeout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments.json:
            print_json(execution.wait().fields)
        else:
            show_output(execution.stream())
            _show_results(execution.info)
    except (KeyboardInterrupt, BrokenPipeError, StockadeError) as error:
        if getattr(error, "code", "") not in NOT_CANCELLED:
            execution.cancel()
        raise
    if arguments.charts or not arguments.json:
        _save_charts(execution.info, folder, quietly=arguments.json)
    return exit_code(execution.info)


def _source(arguments: Namespace) -> str:
    if arguments.code not in (None, "-"):
        if arguments.file:
            raise Failure("Give either --file or the code.")
        data = arguments.code.encode(errors="surrogateescape")
    elif arguments.file:
        data = Path(arguments.file).read_bytes()
    elif sys.stdin is None or (sys.stdin.isatty() and not arguments.code):
        data = b""
    else:
        data = sys.stdin.buffer.read()
    if not data:
        raise Failure("Give the code as an argument, with --file, or on standard input.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Failure("The code is not UTF-8 text.") from None


def _show_results(info: ExecutionInfo) -> None:
    for notice in info.notices:
        warn(notice.detail)
    for result in info.results:
        if result.text:
            print(result.text, flush=True)
    if error := info.error:
        print(error.traceback or label(f"{error.name}: {error.value}"), file=sys.stderr)


def _save_charts(info: ExecutionInfo, folder: Path, *, quietly: bool) -> None:
    for number, png in enumerate(filter(None, (result.png for result in info.results)), 1):
        # The sandbox chooses no part of the name, and "x" neither replaces a file nor follows a link.
        with (path := folder / f"chart-{info.id[:8]}-{number}.png").open("xb") as file:
            file.write(png)
        if not quietly:
            warn(f"Saved {path}")
