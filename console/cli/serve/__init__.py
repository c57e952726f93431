"""The commands that run an installation."""
