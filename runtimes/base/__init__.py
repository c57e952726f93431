"""What every other package may use: paths, running programs, durable writes and the importer."""
