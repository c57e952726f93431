"""A small ASGI application under the real server: `python -m tests.server.sample_app`. Prints its port."""

from console.server.core import Server  # isort: skip

import asyncio
import hashlib
import json
import logging.config
import os
import time
from collections import defaultdict
from urllib.parse import parse_qsl

from console.common import logs

MAX_BODY_BYTES = 1024 * 1024
MAX_UPLOAD_BYTES = 256 * 1024 * 1024
PIECE = b"x" * 65536

gates = defaultdict(asyncio.Event)


async def start(send, status=200):
    await send({"type": "http.response.start", "status": status, "headers": []})


async def write(send, body, more=True):
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def answer(send, value, status=200):
    await start(send, status)
    await write(send, json.dumps(value).encode(), more=False)


async def http(scope, query, receive, send):
    match scope["path"].split("/")[1]:
        case "upload" | "echo":
            if "gate" in query:
                await gates[query["gate"]].wait()
            digest, size, more = hashlib.sha256(), 0, True
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    gates[query.get("on_disconnect")].set()
                    return
                digest.update(message["body"])
                size, more = size + len(message["body"]), message["more_body"]
            await answer(send, {"size": size, "sha256": digest.hexdigest()})
        case "download":
            await start(send)
            for _ in range(int(query["pieces"])):
                await write(send, PIECE)
            await write(send, b"", more=False)
            gates[query.get("on_end")].set()
        case "stream":
            await start(send)
            await write(send, b"first\n")
            while (await receive())["type"] != "http.disconnect":
                pass
            gates[query.get("on_disconnect")].set()
        case "open":
            gates[query["gate"]].set()
            await answer(send, {})
        case "wait":
            await gates[query["gate"]].wait()
            await answer(send, {})
        case "block":
            await start(send)
            await write(send, b"first\n")
            await asyncio.to_thread(time.sleep, 600)
        case "half":
            await start(send)
            await write(send, b"first\n")
            raise RuntimeError("failed halfway")
        case "login" | "invitations":
            logging.getLogger("django.security").warning("Forbidden: %s", scope["path"])
            raise RuntimeError(f"failed on {scope['path']}")
        case "scope":
            await answer(send, {"root_path": scope["root_path"]})
        case "silent":
            return
        case _:
            await answer(send, {}, status=401)


async def websocket(scope, query, receive, send):
    await receive()
    if scope["path"] == "/refuse":
        await send({"type": "websocket.close"})
        return
    await send({"type": "websocket.accept"})
    match scope["path"]:
        case "/echo":
            while (message := await receive())["type"] == "websocket.receive":
                await send(message | {"type": "websocket.send"})
            gates[query.get("on_disconnect")].set()
        case "/flood":
            for _ in range(int(query["pieces"])):
                await send({"type": "websocket.send", "bytes": PIECE})
            gates[query.get("on_end")].set()
        case "/sink":
            await gates[query["gate"]].wait()
            size = 0
            while payload := (await receive()).get("bytes"):
                size += len(payload)
            await send({"type": "websocket.send", "text": str(size)})
        case "/close":
            await send({"type": "websocket.close", "code": int(query["code"])})
        case "/crash":
            raise RuntimeError("failed while open")


async def application(scope, receive, send):
    handler = http if scope["type"] == "http" else websocket
    await handler(scope, dict(parse_qsl(scope["query_string"].decode())), receive, send)


def body_limit(method, path):
    return MAX_UPLOAD_BYTES if method == "PUT" and path.startswith("/upload") else MAX_BODY_BYTES


if __name__ == "__main__":
    logging.config.dictConfig(logs.configuration())
    server = Server(
        application,
        "127.0.0.1",
        0,
        body_limit=body_limit,
        ready_callable=lambda: print(server.port.getHost().port, flush=True),
        **json.loads(os.environ["SERVER_OPTIONS"]),
    )
    server.run()
