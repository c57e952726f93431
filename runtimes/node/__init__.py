"""The privileged daemon that runs sandboxes."""
