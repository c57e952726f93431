from django.db import models


class RuntimeClass(models.Model):
    """The class that is named after a driver exists without a row, until the operator changes it."""

    name = models.SlugField(primary_key=True, max_length=63)
    driver = models.CharField(max_length=20)
    options = models.JSONField(default=dict)
    allow_root = models.BooleanField(default=True)
    # Null is the driver's own figure.
    overhead_mb = models.PositiveIntegerField(null=True)

    def __str__(self) -> str:
        return self.name
