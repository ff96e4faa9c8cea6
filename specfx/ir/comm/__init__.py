"""Collectives as ops, and the process groups and transports under them."""
