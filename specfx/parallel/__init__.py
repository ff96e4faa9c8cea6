"""Sharding a model, launching ranks, and keeping them in agreement."""
