"""Telling a tenant's own servers about its audit events."""
