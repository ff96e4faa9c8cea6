"""`specfx check`: whether the compiled model is right, and why acceptance is low."""
