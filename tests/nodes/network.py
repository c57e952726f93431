"""Network namespaces with nothing but loopback, and the relays that are their only links."""

import ctypes
import fcntl
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def _enter_new_namespace():
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class Namespace:
    """A thread of its own is in it, and so is each socket and process that the thread makes."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1, initializer=_enter_new_namespace)

    def inside(self, function, *arguments, **options):
        return self._thread.submit(function, *arguments, **options).result()

    def close(self):
        self._thread.shutdown()


class Relay:
    """Joins a port of one namespace to the same port of another. It takes two unbound sockets' makers."""

    def __init__(self, port, near, far, listen_at=None):
        self._port, self._far, self._listener = port, far, near()
        # While it is clear nothing passes and nothing is closed, and what was sent arrives afterwards.
        self.passing = threading.Event()
        self.passing.set()
        self.delay_seconds, self.refusing = 0, False
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(listen_at or ("127.0.0.1", port))
        self._listener.listen(1024)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, caller):
        self.passing.wait()
        with suppress(OSError, RuntimeError), caller, self._far() as callee:
            if not self.refusing:
                callee.connect(("127.0.0.1", self._port))
                back = threading.Thread(target=self._copy, args=[callee, caller], daemon=True)
                back.start()
                self._copy(caller, callee)
                back.join()

    def _copy(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(2**20)) and not self.refusing:
                self.passing.wait()
                if self.delay_seconds:
                    time.sleep(self.delay_seconds)
                target.sendall(data)
        self.passing.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR if self.refusing else socket.SHUT_WR)

    def close(self):
        self.refusing = True
        self.passing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
