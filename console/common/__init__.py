"""Shared by the entry points: problems, streaming, downloads, logs and metrics."""
