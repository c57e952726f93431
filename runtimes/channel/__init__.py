"""The one byte stream between the node and a guest agent. Both ends run this code: standard library only.

A snapshot holds the agent that it was taken with, so what a released version means may never change.
docs/formats.md describes the protocol.
"""

VERSION = 1
