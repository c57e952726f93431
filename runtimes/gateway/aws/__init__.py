"""Signs a sandbox's AWS requests again, with keys that it never sees."""
