from sessions.models.artifacts import Artifact, Publication
from sessions.models.audit import Event
from sessions.models.capacity import Installation
from sessions.models.checkpoints import Checkpoint, CheckpointCopy
from sessions.models.commands import Command
from sessions.models.credentials import Credential, Grant
from sessions.models.deleted_tenants import DeletedTenant
from sessions.models.egress import Allowance, Denial, EgressRule
from sessions.models.idempotency import FormSubmission, IdempotentRequest
from sessions.models.identities import GroupMapping, GroupRole, Identity
from sessions.models.images import TenantImage
from sessions.models.invitations import Invitation
from sessions.models.jobs import Job, Step
from sessions.models.lifetimes import Lifetime, SandboxToken
from sessions.models.nodes import Node, RevokedDigest
from sessions.models.previews import Preview, PreviewLogin
from sessions.models.runtime_classes import RuntimeClass
from sessions.models.second_factor import SecondFactor
from sessions.models.sessions import Session, Share
from sessions.models.shared import GatewayAuthority, ImageName, NodeOffer, SharedEntry
from sessions.models.signin import LoginLink, PasswordAttempt
from sessions.models.spares import Spare
from sessions.models.stored import BucketKey, ErasureHold, StaleCopy, StoredState
from sessions.models.stranded import StrandedCopy
from sessions.models.templates import Template
from sessions.models.tenants import Member, Role, Tenant, User
from sessions.models.terminals import Terminal
from sessions.models.tokens import Token
from sessions.models.uploads import Blob, Transfer, Upload, UploadedFile
from sessions.models.usage import UsageInterval, UsageSample
from sessions.models.webhooks import Delivery, Webhook

__all__ = [
    "Allowance",
    "Artifact",
    "Blob",
    "BucketKey",
    "Checkpoint",
    "CheckpointCopy",
    "Command",
    "Credential",
    "DeletedTenant",
    "Delivery",
    "Denial",
    "EgressRule",
    "ErasureHold",
    "Event",
    "FormSubmission",
    "GatewayAuthority",
    "Grant",
    "GroupMapping",
    "GroupRole",
    "IdempotentRequest",
    "Identity",
    "ImageName",
    "Installation",
    "Invitation",
    "Job",
    "Lifetime",
    "LoginLink",
    "Member",
    "Node",
    "NodeOffer",
    "PasswordAttempt",
    "Preview",
    "PreviewLogin",
    "Publication",
    "RevokedDigest",
    "Role",
    "RuntimeClass",
    "SandboxToken",
    "SecondFactor",
    "Session",
    "Share",
    "SharedEntry",
    "Spare",
    "StaleCopy",
    "Step",
    "StoredState",
    "StrandedCopy",
    "Template",
    "Tenant",
    "TenantImage",
    "Terminal",
    "Token",
    "Transfer",
    "Upload",
    "UploadedFile",
    "UsageInterval",
    "UsageSample",
    "User",
    "Webhook",
]
