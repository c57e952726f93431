"""Sandboxes as Pods. The node may run inside the cluster or beside it."""
