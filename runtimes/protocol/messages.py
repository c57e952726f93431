"""The base types of calls. Their type parameters tell mypy, and the decoder, what each end sends."""

from typing import Any, Generic, TypeVar, get_args
from uuid import UUID

from msgspec import Struct

Reply = TypeVar("Reply")
Opening = TypeVar("Opening")
Input = TypeVar("Input")


class Message(Struct, tag=True, tag_field="kind"):
    """It carries its class's name, so a union of them can be decoded."""


class Request(Struct, Generic[Reply], tag=True, tag_field="call", forbid_unknown_fields=True):
    """A call that has one reply. An unknown field is refused, since ignoring it could drop a restriction."""

    @classmethod
    def parameters(cls) -> tuple[Any, ...]:
        return get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]

    @classmethod
    def reply_type(cls) -> type[Reply]:
        return cls.parameters()[-1]


class SessionRequest(Request[Reply]):
    session: UUID


class StreamRequest(Request[Reply], Generic[Opening, Input, Reply]):
    """The node sends one `Opening`. Then the caller may send `Input`s, and the node sends `Reply`s.

    Where these include None, it marks the end.
    """

    @classmethod
    def opening_type(cls) -> type[Opening]:
        return cls.parameters()[0]

    @classmethod
    def input_type(cls) -> type[Input]:
        return cls.parameters()[1]
