"""Getting files out: publications, artifacts, reviews and jobs."""
