"""Runs in a sandbox, and sends what ordinary HTTP/2 clients do not. Prints the outcomes as JSON."""

import http.client
import json
import os
import ssl
import sys
from urllib.parse import urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

AUTHORITY = sys.argv[1]


class Client:
    def __init__(self):
        context = ssl.create_default_context()
        context.set_alpn_protocols(["h2"])
        self.tunnel = http.client.HTTPSConnection(urlsplit(os.environ["https_proxy"]).netloc, context=context)
        self.tunnel.set_tunnel(AUTHORITY)
        self.tunnel.connect()
        self.h2 = H2Connection(H2Configuration(header_encoding="ascii", validate_outbound_headers=False))
        self.h2.initiate_connection()

    def send(self, path="/", *extra, **changes):
        pseudo = {"method": "GET", "scheme": "https", "authority": AUTHORITY, "path": path} | changes
        head = [(f":{name}", value) for name, value in pseudo.items()]
        head += [("authorization", f"Bearer {os.environ['API_KEY']}"), *extra]
        self.h2.send_headers(stream := self.h2.get_next_available_stream_id(), head, end_stream=True)
        return stream

    def outcome(self):
        self.tunnel.sock.sendall(self.h2.data_to_send())
        while data := self.tunnel.sock.recv(65536):
            for event in self.h2.receive_data(data):
                match event:
                    case events.ResponseReceived():
                        return dict(event.headers).get("stockade-denied", dict(event.headers)[":status"])
                    case events.ConnectionTerminated():
                        return event.error_code.name
                    case events.PingAckReceived():
                        return "pong"
        return "closed"

    def ask(self, *arguments, **changes):
        self.send(*arguments, **changes)
        return self.outcome()

    def ping(self):
        self.h2.ping(bytes(8))
        return self.outcome()


def too_many_streams():
    clients = [Client() for _ in range(4)]
    for client in clients:
        for _ in range(64):
            client.send("/wait")
        assert client.ping() == "pong"
    refused = clients[0].ask()
    clients[0].h2.reset_stream(1)
    # Twice, so that the gateway has had a turn to free the stream.
    clients[0].ping()
    clients[0].ping()
    return [refused, clients[0].ask()]


def resets():
    """How many requests could be cancelled once the server had them."""
    count = 0
    # Each time on a new connection, since Node has a limit of its own for one.
    while count < 3000 and (client := Client()).ask() == "200":
        streams = [client.send("/wait") for _ in range(50)]
        client.ask()
        for stream in streams:
            client.h2.reset_stream(stream)
        client.ping()
        count += len(streams)
    return [count, client.ask()]


def bad_heads():
    client = Client()
    return {
        "authority": client.ask("/refused", authority="other.example.com"),
        "scheme": client.ask("/refused", scheme="http"),
        "whole URL": client.ask("https://other.example.com/refused"),
        "space": client.ask("/refused HTTP/1.1"),
        "length": client.ask("/refused", ("content-length", "5"), method="POST"),
        "trace": client.ask("/refused", method="TRACE"),
        "afterwards": client.ask(),
        "ping": client.ping(),
        "host": client.ask("/refused", ("host", "other.example.com")),
        # Short on the wire, since HPACK sends the repeats as references.
        "large": Client().ask("/refused", *[("x-large", "a" * 2000)] * 40),
    }


print(json.dumps(globals()[sys.argv[2]]()))
