"""The store: root filesystems, builds of the runtimes, and copies of the guest agent."""
