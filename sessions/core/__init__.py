"""Actors, access checks, audit, errors and idempotency, which every subject uses."""
