"""Graph-to-graph passes. `backend/pipeline.py` has their order."""
