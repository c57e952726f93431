"""Who is acting."""

from dataclasses import dataclass

from sessions.models import Token, User


@dataclass(frozen=True)
class Actor:
    """A signed-in person, a token's holder or, with no user, Stockade itself."""

    user: User | None
    token: Token | None = None

    @property
    def name(self) -> str:
        return self.user.name if self.user else "system"

    @property
    def only_tenant_id(self) -> int | None:
        """A member's token reaches its own tenant alone, whatever else its user belongs to."""
        return self.token.member.tenant_id if self.token and self.token.member else None

    @property
    def is_operator(self) -> bool:
        return self.user is None or (self.user.is_superuser and self.only_tenant_id is None)


SYSTEM = Actor(user=None)
