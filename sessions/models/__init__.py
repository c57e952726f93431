from sessions.models.audit import Event
from sessions.models.commands import Command
from sessions.models.idempotency import IdempotentRequest
from sessions.models.nodes import Node
from sessions.models.sessions import Session, Share
from sessions.models.tenants import Member, Role, Tenant, User
from sessions.models.terminals import Terminal
from sessions.models.tokens import Token

__all__ = [
    "Command",
    "Event",
    "IdempotentRequest",
    "Member",
    "Node",
    "Role",
    "Session",
    "Share",
    "Tenant",
    "Terminal",
    "Token",
    "User",
]
