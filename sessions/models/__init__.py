from sessions.models.audit import Event
from sessions.models.commands import Command
from sessions.models.idempotency import IdempotentRequest
from sessions.models.invitations import Invitation
from sessions.models.nodes import Node
from sessions.models.sessions import Session, Share
from sessions.models.signin import LoginLink, PasswordAttempt
from sessions.models.tenants import Member, Role, Tenant, User
from sessions.models.terminals import Terminal
from sessions.models.tokens import Token

__all__ = [
    "Command",
    "Event",
    "IdempotentRequest",
    "Invitation",
    "LoginLink",
    "Member",
    "Node",
    "PasswordAttempt",
    "Role",
    "Session",
    "Share",
    "Tenant",
    "Terminal",
    "Token",
    "User",
]
