from django.db import models

from sessions.models.checkpoints import Checkpoint
from sessions.models.nodes import Node


class StrandedCopy(models.Model):
    """What a lost node still has of a session that has since been recovered, restarted or deleted.

    While this row exists, only `sessions.lifecycle.node_return` may touch that copy.
    """

    node = models.ForeignKey(Node, models.CASCADE, related_name="stranded_copies")
    # No foreign key, since the copy must be erased even if its tenant is deleted first.
    session_id = models.UUIDField(db_index=True)
    # The last that the node may have been given.
    generation = models.PositiveIntegerField()
    operation = models.PositiveIntegerField()
    # What the copy is to be kept as. Without one it is erased.
    checkpoint = models.OneToOneField(Checkpoint, models.SET_NULL, null=True, related_name="stranded_copy")
    # The ids of publications whose copies of /output it may have.
    publications = models.JSONField(default=list)
    # Why the last try failed.
    error = models.TextField(blank=True)

    def __str__(self) -> str:
        return self.session_id.hex[:8]
