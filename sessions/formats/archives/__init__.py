"""Reads untrusted zip and tar archives. `reader` unpacks them, and `listing` lists them."""
