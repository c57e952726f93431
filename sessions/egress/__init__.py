"""What a session may reach, and with which credentials."""
