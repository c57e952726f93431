"""`stockade check`: evidence, from inside real sessions, that an installation's boundary holds."""
