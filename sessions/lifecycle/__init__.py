"""Creating, suspending, resuming and ending sessions."""
