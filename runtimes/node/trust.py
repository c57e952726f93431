"""The certificates that sandboxes are to trust: the gateway's CA, and those that the host trusts."""

import hashlib
from pathlib import Path

from runtimes.channel.flow import WINDOW_BYTES
from runtimes.drivers.link import Link
from runtimes.drivers.streams import Stream
from runtimes.gateway.certificates import Authority
from runtimes.gateway.upstream import trusted_certificates


class Trust:
    def __init__(self, node_folder: Path) -> None:
        self.authority, self._of_host = Authority(node_folder / "gateway-ca-v1.pem"), trusted_certificates()
        if len(self._bundle) > WINDOW_BYTES:
            raise SystemExit(
                f"The host's CA bundle and STOCKADE_EXTRA_CA may have {WINDOW_BYTES} bytes in all."
            )

    @property
    def _bundle(self) -> bytes:
        return (self.authority.certificate + self._of_host).encode()

    def send(self, link: Link) -> None:
        """It needs no answer: the agent takes frames in order, so it has these before any command."""
        bundle = self._bundle
        if link.trust != (digest := hashlib.sha256(bundle).hexdigest()):
            link.trust, sending = digest, Stream()
            link.open(sending, {"type": "trust"})
            sending.try_write(bundle)
            sending.end_input()
