"""Tenants, their members, and how people and programs sign in."""
