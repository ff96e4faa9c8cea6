"""`specfx bench`: specfx beside transformers and Inductor."""
