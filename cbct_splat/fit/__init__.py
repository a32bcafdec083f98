"""The splat method. `splat.py` shows its stages."""
