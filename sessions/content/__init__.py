"""Blobs, uploads, and the inputs of sessions."""
