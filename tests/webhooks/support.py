import json
import threading

import standardwebhooks

from tests.client import eventually
from tests.servers import Handler, Server

# In the URL, where Slack has its secret.
URL_SECRET = "T000-B000-s3cr3tpath"


class Inbox(Handler):
    """Keeps each message, waits while the server's `answering` is clear, and answers with its `status`."""

    def fall_back(self):
        self.server.received.append((self.path, dict(self.headers), self.body()))
        self.server.answering.wait()
        self.reply(self.server.status, b"words of the receiver", Location="/elsewhere")


class Receiver(Server):
    def __init__(self, *, tls=True):
        super().__init__(Inbox, "hooks", tls=tls, received=[], status=200, answering=threading.Event())
        self.answering.set()
        # Only a real installation resolves the name.
        self.address = f"{self.url if tls else f'http://127.0.0.1:{self.port}'}/in/{URL_SECRET}"

    def __exit__(self, *failure):
        self.answering.set()
        super().__exit__(*failure)

    def ids(self):
        return [headers["webhook-id"] for _, headers, _ in self.received]

    def bodies(self):
        return [json.loads(body) for _, _, body in self.received]

    def verified(self, secret, count):
        eventually(lambda: len(self.received) >= count)
        return [standardwebhooks.Webhook(secret).verify(body, headers) for _, headers, body in self.received]


def subscribe(stack, tenant, receiver, *kinds, **fields):
    """As the operator, since every receiver of a test is on loopback."""
    return stack.operator.ok(
        "POST", f"/webhooks?tenant={tenant}", url=receiver.address, kinds=kinds, private=True, **fields
    )
