"""The privileged daemon that runs sandboxes, its socket protocol, and its client."""
