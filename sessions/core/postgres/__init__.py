"""Django's PostgreSQL backend, made to store whatever SQLite can, and to hold its connections briefly."""
