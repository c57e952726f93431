"""What the node keeps on disk: images, runtime builds, volumes and snapshots."""
