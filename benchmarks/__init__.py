"""`stockade bench`: each figure beside a peer's, measured in turns in one run. See docs/performance.md."""
