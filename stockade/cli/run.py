"""`stockade run`."""

import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stockade import Client, Command, CommandInfo, Output, StockadeError
from stockade.cli.common import Failure, print_json, warn, with_client

# As `timeout` and `docker run` use them, so that they are not taken for the command's own.
TIMED_OUT, FAILED, INTERRUPTED = 124, 125, 130
# A cancel would fail in the same way, or wake a session that is to stay asleep.
NOT_CANCELLED = ("unreachable", "session_queued", "max_awake", "time_up")


@with_client(failed=FAILED)
def run(client: Client, arguments: Namespace) -> int:
    program = _program(arguments)
    if arguments.raw and (sys.stdout.isatty() or arguments.json):
        raise Failure(
            "--raw writes bytes that no filter has seen. Send them to a file or a pipe, without --json."
        )
    piped = not (arguments.no_stdin or sys.stdin is None or sys.stdin.isatty())
    given = {"cwd": arguments.cwd, "shell": arguments.shell, "timeout_seconds": arguments.timeout}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    command = client.session(arguments.session).start(
        program,
        env=dict(arguments.env),
        user="root" if arguments.root else "user",
        stdin=piped,
        **options,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failures: list[StockadeError] = []
    try:
        if not arguments.json:
            for notice in command.info.notices:
                warn(notice.detail)
        if piped:
            threading.Thread(target=_pass_input, args=(command, failures), daemon=True).start()
        if arguments.json:
            print_json(command.wait().fields)
        elif arguments.raw:
            _show_raw(command)
        else:
            show_output(command.stream())
    except (KeyboardInterrupt, BrokenPipeError, StockadeError) as error:
        if getattr(error, "code", "") not in NOT_CANCELLED:
            command.cancel()
        raise
    if failures:
        raise Failure(f"Its input was cut short, so it was cancelled. {failures[0]}", failures[0].code)
    return exit_code(command.info)


def _program(arguments: Namespace) -> str | list[str]:
    words: list[str] = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if arguments.file:
        if words:
            raise Failure("Give either --file or a command.")
        try:
            return Path(arguments.file).read_bytes().decode()
        except UnicodeDecodeError:
            raise Failure(f"{arguments.file} is not UTF-8 text.") from None
    if not words or words[0].startswith("-"):
        raise Failure("Give options first, then the session, then the command.")
    return words[0] if len(words) == 1 else words


def _pass_input(command: Command, failures: list[StockadeError]) -> None:
    try:
        while data := os.read(sys.stdin.fileno(), 256 * 1024):
            command.send(data)
        command.send(close=True)
    except StockadeError as error:
        if error.code != "command_finished" and not command.refresh().finished:
            failures.append(error)
            command.cancel()
    except RuntimeError:
        # The command has ended, and the client is closed.
        return


def show_output(outputs: Iterable[Output]) -> None:
    for output in outputs:
        if output.dropped_bytes:
            warn(
                f"{output.dropped_bytes} bytes of {output.stream} were dropped: see the session's output_mb."
            )
        print(output.text, end="", file=getattr(sys, output.stream), flush=True)


def _show_raw(command: Command) -> None:
    offset = 0

    def catch_up() -> None:
        nonlocal offset
        while data := command.read("stdout", offset):
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
            offset += len(data)

    while not command.refresh(0.2).finished:
        catch_up()
    catch_up()
    print(command.info.stderr, end="", file=sys.stderr)


def exit_code(info: CommandInfo) -> int:
    if info.denied_hosts and info.exit_code != 0:
        warn(f"The session was refused these hosts: {', '.join(info.denied_hosts)}.")
    if info.reason == "out_of_memory":
        warn("A process was killed because the session ran out of memory.")
    if info.exit_code is not None:
        return info.exit_code
    warn(f"The command's state is {info.state}{f' ({info.reason})' if info.reason else ''}.")
    return {"timed_out": TIMED_OUT, "cancelled": INTERRUPTED}.get(info.state, FAILED)
