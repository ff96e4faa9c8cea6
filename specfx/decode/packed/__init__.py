"""Models whose weights stay in a packed format."""
