"""Authentication, sandbox look-up and error responses."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from console.api.conventions import Request
from console.common import problems
from console.e2b import signatures
from console.e2b.schemas import unsupported
from sessions.core import access, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, NotFound, Refusal, Unauthenticated
from sessions.lifecycle import lifetimes
from sessions.models import Lifetime, Session, Tenant
from sessions.people import tokens
from sessions.work import files

KEY_PREFIX = "e2b_"
ENVD_PORT = "49983"
HOMES = {"user": "/home/user", "root": "/root"}
# Variables of a session, so that templates, snapshots and forks all inherit them.
DEFAULT_USER, DEFAULT_CWD = "E2B_DEFAULT_USER", "E2B_DEFAULT_CWD"
# Their status is 409, which the SDK takes to mean that the work was done already.
INVALID_ARGUMENT_CODES = (
    "is_a_directory",
    "not_a_directory",
    "not_a_file",
    "no_attributes",
    "other_filesystem",
    "no_pty",
)

View = Callable[..., HttpResponseBase]


class SandboxGone(Refusal):
    def __init__(self, why: str) -> None:
        # The SDK looks for these words.
        super().__init__("sandbox_gone", f"The sandbox was not found. {why}")


def _status_of(refusal: Refusal) -> int:
    if isinstance(refusal, SandboxGone):
        return 502
    wrong = isinstance(refusal, Invalid) or refusal.code in (
        *INVALID_ARGUMENT_CODES,
        "snapshot_failed",
        "session_busy",
    )
    return 400 if wrong else problems.status_of(refusal)


def error_of(refusal: Refusal) -> dict[str, Any]:
    return {"code": _status_of(refusal), "message": problems.message_of(refusal)}


def refused(refusal: Refusal) -> JsonResponse:
    response = JsonResponse(error_of(refusal), status=_status_of(refusal))
    if refusal.code not in ("rate_limited", "node_unavailable"):
        response["Should-Retry"] = "false"
    return response


def by_method(**views: View) -> View:
    @csrf_exempt
    def dispatch(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        try:
            if request.method not in views:
                raise unsupported(f"{request.method} on this route")
            return views[request.method](request, **arguments)
        except Refusal as refusal:
            return refused(refusal)

    return dispatch


def with_api_key(view: View) -> View:
    @wraps(view)
    def authenticated(request: Request, **arguments: Any) -> HttpResponseBase:
        key = request.headers.get("X-API-Key", "").strip()
        if not key.startswith((KEY_PREFIX, tokens.PREFIX)):
            raise Unauthenticated("token_required", "Set E2B_API_KEY to a token, with e2b_ in place of stk_.")
        request.auth = tokens.authenticate(tokens.PREFIX + key[len(KEY_PREFIX) :])
        return view(request, **arguments)

    return authenticated


def tenant_of(actor: Actor, slug: str | None = None) -> Tenant:
    return access.tenant_for(actor, slug or ("default" if actor.is_operator else None))


@dataclass
class Caller:
    """Someone with a sandbox's access token."""

    actor: Actor
    lifetime: Lifetime
    user: str
    _secret: str

    @classmethod
    def of(cls, request: HttpRequest, port: str = ENVD_PORT) -> "Caller":
        headers = request.headers
        if headers.get("E2b-Sandbox-Port", port) != port:
            raise unsupported("calls to a sandbox's own ports")
        secret, sandbox_id = headers.get("X-Access-Token", ""), headers.get("E2b-Sandbox-Id", "")
        return cls._holding(request, secret, sandbox_id, request.GET.get("username") or _basic_user(request))

    @classmethod
    def of_transfer(cls, request: HttpRequest, operation: signatures.Operation) -> "Caller":
        """Or someone with a signed URL, whose headers have no say, since they are not signed."""
        if "signature" not in request.GET or "X-Access-Token" in request.headers:
            return cls.of(request)
        secret, sandbox_id = signatures.signer_of(request.GET, operation)
        return cls._holding(request, secret, sandbox_id, request.GET.get("username", ""))

    @classmethod
    def _holding(cls, request: HttpRequest, secret: str, sandbox_id: str, user: str) -> "Caller":
        actor = tokens.count_request(tokens.authenticate_sandbox_token(secret, sandbox_id))
        vars(request)["auth"] = actor
        lifetime = lifetime_of(actor, sandbox_id)
        return cls(
            actor, lifetime, validation.user(user or lifetime.session.env.get(DEFAULT_USER, "user")), secret
        )

    def session(self) -> Session:
        """Resumes a paused sandbox if it has auto-resume."""
        try:
            return lifetimes.use(self.lifetime, actor=self.actor)
        except NotFound as refusal:
            raise SandboxGone(refusal.detail) from None

    def path(self, path: str) -> str:
        """Relative paths start at the user's home, where Stockade's own start at the workspace."""
        inside = path[2:] if path == "~" or path.startswith("~/") else path
        return files.full_path(path if path.startswith("/") else f"{HOMES[self.user]}/{inside}")

    def still_allowed(self, *, raw: bool = False) -> Callable[[], None]:
        def check() -> None:
            sandbox_id = self.lifetime.session.id.hex
            now = lifetime_of(tokens.authenticate_sandbox_token(self._secret, sandbox_id), sandbox_id)
            if now.paused:
                raise SandboxGone("It has been paused.")
            if raw:
                access.require_raw_exports(now.session)

        return check


def lifetime_of(actor: Actor, sandbox_id: str) -> Lifetime:
    try:
        return lifetimes.lifetime_for(actor, sandbox_id, need=Can.CONTROL)
    except NotFound:
        raise SandboxGone("The sandbox was killed or reached its end of life.") from None


def _basic_user(request: HttpRequest) -> str:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    try:
        return base64.b64decode(encoded).decode().partition(":")[0] if scheme == "Basic" else ""
    except ValueError:
        raise Invalid("user", "The Authorization header is not base64.") from None
