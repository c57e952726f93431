"""Every request, reply, record and error between `sessions` and the node, with the client and its TLS."""
