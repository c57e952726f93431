"""The commands that are a client of the REST API."""
