"""Measurements that need a checkout, since they use the tests' helpers. They are not in the wheel."""
