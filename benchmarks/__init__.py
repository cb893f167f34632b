"""fastbp against its own reference, and against its peers. See `docs/performance.md`."""
