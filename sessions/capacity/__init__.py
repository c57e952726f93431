"""Quotas, fairness, usage and storage."""
