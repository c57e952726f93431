"""A real gRPC server on loopback. Messages are plain bytes, so it needs no generated code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.servers import CA

ENDLESS_MESSAGE_BYTES = 64 * 1024


class GrpcServer:
    def __init__(self, *, tls=True, ca=CA):
        self.host, self.keys, self.sent, self.cancelled = "grpc.example.com", [], 0, threading.Event()
        handlers = {
            "Same": grpc.unary_unary_rpc_method_handler(self.same),
            "Reveal": grpc.unary_unary_rpc_method_handler(self.reveal),
            "Refuse": grpc.unary_unary_rpc_method_handler(self.refuse),
            "Zipped": grpc.unary_unary_rpc_method_handler(self.zipped),
            "Stop": grpc.unary_unary_rpc_method_handler(self.stop),
            "Numbers": grpc.unary_stream_rpc_method_handler(self.numbers),
            "Endless": grpc.unary_stream_rpc_method_handler(self.endless),
            "Count": grpc.stream_unary_rpc_method_handler(self.count),
            "Echo": grpc.stream_stream_rpc_method_handler(self.echo),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(8),
            [grpc.method_handlers_generic_handler("t", handlers)],
            options=[("grpc.max_concurrent_streams", 8), ("grpc.so_reuseport", 0)],
        )
        if tls:
            issued = ca.issue_cert(self.host)
            pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
            self.port = self._server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        self.authority = f"{self.host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()

    def key(self, context):
        self.keys.append(key := dict(context.invocation_metadata()).get("authorization"))
        return key

    def same(self, request, context):
        self.key(context)
        return request

    def reveal(self, request, context):
        key = self.key(context)
        context.send_initial_metadata([("echo", key)])
        context.set_trailing_metadata([("echo", key), ("echo-bin", f"<{key}>".encode())])
        return f"<{key}>".encode()

    def refuse(self, request, context):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"<{self.key(context)}>")

    def zipped(self, request, context):
        context.set_compression(grpc.Compression.Gzip)
        return request or self.key(context).encode() * 100

    def stop(self, request, context):
        self._server.stop(60)
        return b""

    def numbers(self, request, context):
        return (b"%d" % number for number in range(int(request)))

    def endless(self, request, context):
        context.add_callback(self.cancelled.set)
        while True:
            yield bytes(ENDLESS_MESSAGE_BYTES)
            self.sent += ENDLESS_MESSAGE_BYTES

    def count(self, requests, context):
        return b"%d" % sum(map(len, requests))

    def echo(self, requests, context):
        self.key(context)
        yield from requests
