"""The commands that are a client of the REST API. They start quickly, since they load no Django."""
