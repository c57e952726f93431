"""Making a template from a session as it is now."""

from sessions.core.actors import Actor
from sessions.lifecycle import checkpoint_store, checkpoints, templates
from sessions.models import Checkpoint, Session, Template


def save_as_template(
    session: Session, name: str, *, actor: Actor, memory: bool, labels: dict[str, str]
) -> Template:
    """The actor must control the session. Its checkpoint is not listed, and lasts as long as the template."""
    taken = checkpoints.take_checkpoint(session, actor=actor, memory=memory, kind=Checkpoint.Kind.TEMPLATE)
    try:
        return templates.create_from_checkpoint(taken, name, actor=actor, labels=labels)
    finally:
        checkpoint_store.hide(Checkpoint.objects.filter(pk=taken.pk), actor=actor)
