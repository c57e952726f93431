"""What a session can be made from: images, builds and runtime classes."""
