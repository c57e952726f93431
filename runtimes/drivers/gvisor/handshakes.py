"""Whether a checkpoint caught a TCP handshake. A build of 2024 hangs for ever when it restores one.

Asking the guest beforehand would race with its clients, and a paused sandbox answers nothing. So this reads
gVisor's state file: a table of types, then every object as tagged, variable-length values.
It runs as a script, since a sandbox chooses how large that file is and the node has one thread.
"""

import mmap
import re
import sys
from collections.abc import Callable

_ENDPOINT, _STATE_FIELD = b"pkg/tcpip/transport/tcp.Endpoint", b"state"
_SYN_SENT, _SYN_RECEIVED = 2, 3
_UINT, _STRUCT, _FIELDS, _TYPE = 2, 11, 13, 17
# Builds before September 2024 put a length before each write, and write a number a byte at a time.
_ONE_BYTE = b"\0\0\0\1"
_MAGIC_BYTES, _LENGTH_BYTES, _HASH_BYTES = 8, 8, 32


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        metadata_bytes = int.from_bytes(data[_MAGIC_BYTES : _MAGIC_BYTES + _LENGTH_BYTES])
        self._data, self.position = data, _MAGIC_BYTES + _LENGTH_BYTES + metadata_bytes + _HASH_BYTES
        self._prefix = _ONE_BYTE if data[self.position : self.position + 4] == _ONE_BYTE else b""
        # How to pass over a value, by its tag. Numbers of every kind are left out.
        self._skips: dict[int, Callable[[], object]] = {
            5: lambda: None,
            6: self._reference,
            7: self.text,
            8: self._slice,
            9: lambda: self._elements(1),
            10: lambda: self._elements(2),
            _STRUCT: lambda: (self.number(), self.skip()),
            12: lambda: None,
            _FIELDS: lambda: [self.skip() for _ in range(self.number())],
            14: self._interface,
        }

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            self.position += len(self._prefix) + 1
            value |= (self._data[self.position - 1] & 0x7F) << shift
            if self._data[self.position - 1] < 0x80:
                break
        return value

    def encoded(self, *numbers: int) -> bytes:
        found = b""
        for number in numbers:
            while number >= 0x80:
                found, number = found + self._prefix + bytes([number & 0x7F | 0x80]), number >> 7
            found += self._prefix + bytes([number])
        return found

    def text(self, length: int | None = None) -> bytes:
        length = self.number() if length is None else length
        self.position += len(self._prefix) + length
        return self._data[self.position - length : self.position]

    def skip(self, tag: int | None = None) -> int:
        tag = self.number() if tag is None else tag
        self._skips.get(tag, self.number)()
        return tag

    def types(self) -> tuple[int, list[tuple[bytes, list[bytes]]]]:
        """The start of a graph: how many objects it has, and each type's name and fields."""
        count, found = self.number() & ~(1 << 63), []
        while self._data[self.position : self.position + len(self._prefix) + 1] == self.encoded(_TYPE):
            self.number()
            found.append((self.text(), [self.text() for _ in range(self.number())]))
        return count, found

    def _elements(self, width: int) -> None:
        """Only the first of an array, or the first pair of a map, has tags."""
        count = self.number()
        tags = [self.skip() for _ in range(width if count else 0)]
        for tag in tags * (count - 1):
            self.skip(tag)

    def _slice(self) -> None:
        self.number()
        self.number()
        self._reference()

    def _interface(self) -> None:
        self._type_spec()
        self.skip()

    def _reference(self) -> None:
        self.number()
        steps = self.number()
        for _ in range(steps):
            # A field's name is given by its length, negated and in zigzag form.
            if (step := self.number()) & 1:
                self.text((step + 1) // 2)
        if steps:
            self._type_spec()

    def _type_spec(self) -> None:
        kind = self.number()
        if kind in (0, 2):
            self.number()
        for _ in range({1: 1, 2: 1, 3: 1, 4: 2}.get(kind, 0)):
            self._type_spec()


def count_in(data: mmap.mmap) -> int:
    reader = _Reader(data)
    # The first graph is the processor's features. Each object follows its id.
    for _ in range(2 * reader.types()[0]):
        reader.skip()
    # The agent's own listener is always one, so its type is always there.
    types = reader.types()[1]
    number = [name for name, _ in types].index(_ENDPOINT) + 1
    fields, found = types[number - 1][1], 0
    for start in re.finditer(re.escape(reader.encoded(_STRUCT, number, _FIELDS, len(fields))), data):
        reader.position = start.end()
        for _ in range(fields.index(_STATE_FIELD)):
            reader.skip()
        found += reader.number() == _UINT and reader.number() in (_SYN_SENT, _SYN_RECEIVED)
    return found


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        print(count_in(content))
