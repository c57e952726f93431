"""Which node has a session, and calling it."""
