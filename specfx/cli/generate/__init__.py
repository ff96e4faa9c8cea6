"""`specfx generate`: answer prompts."""
