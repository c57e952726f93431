"""The entry points: each parses, authorises, calls one function of `sessions`, and renders."""
