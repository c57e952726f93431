"""Excel, Word and PDF files. Only `parser`, which is a confined process, reads their bytes."""
