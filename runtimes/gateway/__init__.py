"""The only way from a sandbox to the network: a proxy that denies by default and holds the real secrets."""
