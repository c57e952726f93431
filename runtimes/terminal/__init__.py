"""What stands between a sandbox's output and a person: the filter, the screen and the recording."""
