"""Makes a request that creates something safe to repeat."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from django.db import models, transaction
from django.utils import timezone

from sessions.core import locks
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models.idempotency import FormSubmission, IdempotentRequest

KEPT_FOR = timedelta(hours=24)
MAX_KEY_LENGTH = 255

Made = TypeVar("Made", bound=models.Model)


class Once:
    """One caller's key, with a fingerprint of the request that came with it. With no key it does nothing."""

    def __init__(self, actor: Actor, key: str | None, fingerprint: str) -> None:
        if key and len(key) > MAX_KEY_LENGTH:
            raise Invalid("Idempotency-Key", f"It may be at most {MAX_KEY_LENGTH} characters long.")
        self._identity = {"user": actor.user, "scope": str(actor.only_tenant_id or ""), "key": key}
        self._fingerprint = fingerprint
        self._active = bool(key)

    def hold(self, *more: locks.Lock) -> None:
        """For a transaction that needs locks before `make`. The key's own comes first."""
        key = [locks.request(ascii(list(self._identity.values())))] if self._active else []
        locks.hold(*key, *more)

    def is_repeat(self) -> bool:
        """Whether the key has been used, whatever the fingerprint."""
        return self._active and IdempotentRequest.objects.filter(**self._identity).exists()

    def earlier(self, model: type[Made]) -> Made | None:
        """What this request made before, if it has been seen."""
        seen = IdempotentRequest.objects.filter(**self._identity).first() if self._active else None
        if seen is None:
            return None
        made = None
        if seen.fingerprint == self._fingerprint:
            made = model._default_manager.filter(pk=seen.object_id).first()
        if made is None:
            raise Invalid(
                "Idempotency-Key",
                "This key was used for a different request, or its result no longer exists. Send a new key.",
                code="idempotency_key_reused",
            )
        return made

    def make(self, model: type[Made], create: Callable[[], Made]) -> tuple[Made, bool]:
        """Return the object, and whether this call made it.

        The key commits with the object, so neither a crash nor a parallel repeat can make a second one.
        `create` runs in a transaction, and so must not call the node.
        """
        with transaction.atomic():
            return self.make_in_transaction(model, create)

    def make_in_transaction(self, model: type[Made], create: Callable[[], Made]) -> tuple[Made, bool]:
        self.hold()
        if earlier := self.earlier(model):
            return earlier, False
        made = create()
        if self._active:
            IdempotentRequest.objects.create(
                **self._identity, fingerprint=self._fingerprint, object_id=str(made.pk)
            )
        return made, True

    def forget(self) -> None:
        """Free the key, when what it made has been undone."""
        if self._active:
            IdempotentRequest.objects.filter(**self._identity).delete()


def without_key(actor: Actor) -> Once:
    return Once(actor, None, "")


def forget_keys_of(undone: models.Model) -> None:
    """Like `Once.forget`, for a process that did not take the request. The object must have a UUID."""
    IdempotentRequest.objects.filter(object_id=str(undone.pk)).delete()


def forget_old_keys() -> None:
    IdempotentRequest.objects.filter(created_at__lt=timezone.now() - KEPT_FOR).delete()
    FormSubmission.objects.filter(expires_at__lt=timezone.now()).delete()
