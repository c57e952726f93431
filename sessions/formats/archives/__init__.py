"""Reads untrusted zip and tar archives. Start at `reader.read_files`."""
