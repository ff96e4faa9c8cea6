"""`specfx dump`: what each pass does to a model, with no weights and no device."""
