"""The rules and the database. Knows no HTTP."""
