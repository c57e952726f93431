"""The websockets under /ws."""
