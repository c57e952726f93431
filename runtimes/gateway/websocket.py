"""Forwards a server's websocket frames without the secrets in them."""

from websockets.frames import Frame, Opcode
from wsproto.frame_protocol import MAX_PAYLOAD_NORMAL, FrameDecoder, ParseFailed

from runtimes.base.sizes import MIB
from runtimes.gateway.headers import SecretSwap
from runtimes.gateway.pipes import Pipe
from runtimes.gateway.redaction import Redactor, Unredactable, redact

# A longer frame goes on as fragments. The parser is wsproto's because it needs no whole frame in memory.
MAX_FRAME_BYTES = MIB


class _Frames:
    def __init__(self, swap: SecretSwap) -> None:
        self._swap, self._redactor = swap, Redactor(swap.patterns)
        self._decoder = FrameDecoder(client=True)
        self._opcode, self._payload = Opcode.CONT, bytearray()

    def feed(self, data: bytes) -> bytes:
        self._decoder.receive_bytes(data)
        frames = []
        while part := self._decoder.process_buffer():
            assert isinstance(part.payload, bytes | bytearray)
            opcode, payload = Opcode(part.opcode), bytes(part.payload)
            if part.opcode.iscontrol():
                frames.append(Frame(opcode, self._control_payload(opcode, payload)))
                continue
            last = part.frame_finished and part.message_finished
            self._opcode = opcode or self._opcode
            self._payload += self._redactor.feed(payload, last=last, more_soon=True)
            if part.frame_finished or len(self._payload) > MAX_FRAME_BYTES:
                frames.append(Frame(self._opcode, bytes(self._payload), fin=last))
                self._opcode, self._payload = Opcode.CONT, bytearray()
        return b"".join(frame.serialize(mask=False) for frame in frames)

    def _control_payload(self, opcode: Opcode, payload: bytes) -> bytes:
        code, text = (payload[:2], payload[2:]) if opcode is Opcode.CLOSE else (b"", payload)
        shown = code + redact(text, self._swap.patterns())
        if len(shown) > MAX_PAYLOAD_NORMAL:
            return code + redact(text, self._swap.patterns(), keep_length=True)
        return shown


async def pump_redacted(server: Pipe, client: Pipe, swap: SecretSwap) -> None:
    """No extension was offered, so a compressed frame is an error like any other."""
    frames = _Frames(swap)
    try:
        while data := await server.read():
            if output := frames.feed(data):
                await client.write(output)
    except ParseFailed:
        raise Unredactable("It is not a valid websocket frame.") from None
    await client.write_eof()
