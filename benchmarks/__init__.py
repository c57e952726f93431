"""`stockade bench`: Stockade and its peers, measured alternately in one run. See docs/performance.md."""
