"""What each session keeps on the node's disk: its volume and its snapshot."""
