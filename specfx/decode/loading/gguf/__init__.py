"""Checkpoints in GGUF, which is llama.cpp's format."""
