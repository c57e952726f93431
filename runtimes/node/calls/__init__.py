"""The calls that the node answers, by subject. Each module's public coroutines are its calls."""
