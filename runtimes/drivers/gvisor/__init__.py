"""Sandboxes on gVisor, driven through `runsc` with no container engine."""
