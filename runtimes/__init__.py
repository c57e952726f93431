"""All that touches a sandbox. Imports no Django."""
