"""How a state is written to the bucket, and read back."""
