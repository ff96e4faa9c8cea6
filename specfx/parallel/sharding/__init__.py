"""Slicing a model over the ranks, and what a sliced model does when it is called or saved."""
