"""What the edges share: problems, streaming, downloads, logs and metrics."""
