"""Stages and reports as JSON, text and HTML. Only `describe` and what it imports need torch."""
