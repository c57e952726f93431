"""Requests to `guest.microvm`. The guest may ignore them, so each wait ends and no guard rests on one."""

import asyncio
import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

# Of the named pipes `.in` and `.out`, in the run folder.
NAME = "control"


def send(folder: Path, action: str, request_id: str = "") -> None:
    """`flush` writes out the guest's cache, and `hold` stops the workload first.

    `wake` sets the clock and reseeds the random generator, and only then lets the workload go.
    """
    request = {"do": action, "id": request_id, "time": time.time(), "seed": secrets.token_hex(32)}
    with suppress(OSError):
        pipe = os.open(folder / f"{NAME}.in", os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"\n{json.dumps(request)}\n".encode())
        finally:
            os.close(pipe)


async def call(folder: Path, action: str, seconds: float) -> bool:
    """Whether the guest said in time that it was done."""
    try:
        pipe = os.open(folder / f"{NAME}.out", os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    request_id, received = secrets.token_hex(8), b""
    try:
        send(folder, action, request_id)
        deadline = time.monotonic() + seconds
        # Polled, so that a guest that floods the pipe gets no more of the node's time.
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                if not (data := os.read(pipe, 65536)):
                    return False
                if request_id.encode() in (received := received[-len(request_id) :] + data):
                    return True
            await asyncio.sleep(0.005)
        return False
    finally:
        os.close(pipe)
