from django.db import models


class Node(models.Model):
    """A daemon that runs sandboxes, and how far its journal has been read."""

    name = models.CharField(primary_key=True, max_length=63)
    journal_id = models.CharField(max_length=32, blank=True)
    journal_cursor = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name
