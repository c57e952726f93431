"""The only program that loads the native emulator. It forks a confined process for each request of the node.

Loading the library's declarations takes a quarter of a second, and a fork shares them. The server itself
never sees a terminal's bytes, so no process inherits another's.
"""

import fcntl
import gc
import os
import pickle
import signal
import socket
import time
from typing import BinaryIO

from runtimes.base.sizes import MIB
from runtimes.terminal.confinement import drop_privileges, restrict_system_calls
from runtimes.terminal.emulator import Emulator
from runtimes.terminal.messages import CURSOR, HEADER, STATUS, Question, Repaint, Text
from runtimes.terminal.repaint import repaint
from runtimes.terminal.sequences import Query, QueryKind

MAX_MEMORY_BYTES = 192 * MIB
_F_SETSIG = 10


def _answer(question: Question, emulator: Emulator) -> bytes:
    column, row = emulator.cursor
    match question:
        case Text():
            return CURSOR.pack(row, column) + emulator.text().encode()
        case Repaint(scrollback_bytes):
            return repaint(emulator, scrollback_bytes)
        case Query():
            top = emulator.margins()[0] if emulator.mode(6) else 1
            is_set = question.is_for_known_mode and emulator.mode(
                question.number, question.kind == QueryKind.ANSI_MODE
            )
            return STATUS.pack(*emulator.size, max(row + 2 - top, 1), column + 1, is_set)
    return b""


def _send(answers: BinaryIO, answer: bytes, seconds: float = 0) -> None:
    answers.write(HEADER.pack(len(answer), int(seconds * 1e6)) + answer)
    answers.flush()


def _emulate(connection: int, kill_pipe: int) -> None:
    os.closerange(0, 3)
    # The kernel kills this process, even if stopped, when the node closes the pipe's other end or dies.
    fcntl.fcntl(kill_pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(kill_pipe, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(kill_pipe, fcntl.F_SETFL, os.O_ASYNC)
    with open(connection, "rb") as requests, open(connection, "wb", closefd=False) as answers:
        try:
            restrict_system_calls()
        except OSError as error:
            return _send(answers, str(error).encode())
        _send(answers, b"")
        (size, *steps), question = pickle.load(requests)
        emulator = Emulator(*size)
        while True:
            started = time.thread_time()
            for step in steps:
                if isinstance(step, bytes):
                    emulator.feed(step)
                else:
                    emulator.resize(*step)
            seconds = time.thread_time() - started
            _send(answers, _answer(question, emulator), seconds)
            steps, question = pickle.load(requests)


def main() -> None:
    # cffi parses each C type at its first use. Done here, that is done once for every process.
    with Emulator(80, 24) as emulator:
        emulator.feed("\x1b[31me\u0301\x1b[K".encode() + b"\r\nx" * 30)
        for question in (Text(), Repaint(100)):
            _answer(question, emulator)
    drop_privileges(MAX_MEMORY_BYTES)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection would write to, and so copy, every page that a child shares.
    gc.freeze()
    node = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(node, 1, 2)[1]:
        if os.fork() == 0:
            try:
                _emulate(*descriptors)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
