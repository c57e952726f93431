"""Terminal output: the allow-list filter, the emulator's process, and the recording."""
