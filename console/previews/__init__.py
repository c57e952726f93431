"""The proxy that serves sessions' web apps, each under a host name of its own."""
