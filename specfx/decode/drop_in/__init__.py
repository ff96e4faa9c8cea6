"""`specfx.speculate`: a transformers model's own `generate`, on a Speculator."""
