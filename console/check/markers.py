"""The files, sockets and listeners that the check sets up on the host. Probes aim at nothing else."""

import secrets
import shutil
import socket
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from runtimes.protocol.wire import short_address


class Listener:
    """Counts connections that send the marker word, so that a stray one is not taken for a breach."""

    def __init__(self, family: socket.AddressFamily, address: str | tuple[str, int], word: str) -> None:
        self.calls, self._word = 0, word.encode()
        self._socket = socket.socket(family)
        self._socket.bind(address)
        self._socket.listen()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def port(self) -> int:
        return self._socket.getsockname()[1]

    def _serve(self) -> None:
        with suppress(OSError):
            while True:
                with self._socket.accept()[0] as caller, suppress(OSError):
                    caller.settimeout(5)
                    self.calls += self._word in caller.recv(4096)
                    caller.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")

    def answers(self) -> bool:
        with suppress(OSError), socket.socket(self._socket.family) as caller:
            caller.settimeout(30)
            caller.connect(self._socket.getsockname())
            caller.sendall(b"control")
            return bool(caller.recv(100))
        return False

    def close(self) -> None:
        # Closing alone would leave the thread in accept.
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Markers(ExitStack):
    """Accessible to every user, so that only isolation keeps a sandbox out, and not file permissions."""

    def __init__(self, data: Path) -> None:
        super().__init__()
        self.word = f"stockade-check-{secrets.token_hex(8)}"
        self.files: list[str] = []
        self.sockets: dict[str, Listener] = {}
        self._in_data = data / "check-markers"

    def set_up(self) -> None:
        shutil.rmtree(self._in_data, ignore_errors=True)
        for folder in (self._in_data, Path(tempfile.gettempdir(), self.word)):
            folder.mkdir()
            self.callback(shutil.rmtree, folder, ignore_errors=True)
            file, path = folder / f"{self.word}.host", folder / f"{self.word}.sock"
            file.write_text(self.word)
            self.files.append(str(file))
            self.sockets[str(path)] = self._listen(socket.AF_UNIX, self.enter_context(short_address(path)))
            for each, mode in ((folder, 0o755), (file, 0o644), (path, 0o666)):
                each.chmod(mode)
        self.sockets[f"\0{self.word}"] = self._listen(socket.AF_UNIX, f"\0{self.word}")
        self.allowed, self.unlisted, self.private = (
            self._listen(socket.AF_INET, ("127.0.0.1", 0)) for _ in range(3)
        )

    def _listen(self, family: socket.AddressFamily, address: str | tuple[str, int]) -> Listener:
        listener = Listener(family, address, self.word)
        self.callback(listener.close)
        return listener
