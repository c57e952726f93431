"""The agent that is PID 1 in every sandbox. Standard library only, and never trusted by the host."""
