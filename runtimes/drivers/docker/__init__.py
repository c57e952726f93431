"""Sandboxes as hardened containers, through the Engine API alone: the engine may be on another machine."""
