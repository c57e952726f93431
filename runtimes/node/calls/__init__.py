"""The handlers of the calls in runtimes.protocol, by subject."""
