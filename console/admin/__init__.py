"""The operator's pages: a site of Django's admin, in the console's frame."""
