"""Run one step of an unmodified model over a cache, as one compiled graph."""
