"""Keeping a model instance in step with a conditional update."""

from collections.abc import Mapping

from django.db.models import Model


def assign(row: Model, changes: Mapping[str, object]) -> None:
    for name, value in changes.items():
        setattr(row, name, value)
