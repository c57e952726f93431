"""Celery and its schedule."""
