"""Django's SQLite backend, with a queue for a process's writers."""
