"""Written by `scripts/unasync`. Change `stockade._async`, and run that."""
