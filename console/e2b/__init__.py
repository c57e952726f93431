"""E2B's wire protocol, as its SDK speaks it. docs/e2b.md lists the differences."""
