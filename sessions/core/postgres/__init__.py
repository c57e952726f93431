"""Django's PostgreSQL backend, made to keep the promises that the rules rely on SQLite for."""
