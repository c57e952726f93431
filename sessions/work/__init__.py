"""What is done inside a session: commands, terminals and files."""
