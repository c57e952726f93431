"""What lies in the bucket: its keys, uploading, fetching, evicting and erasing."""
