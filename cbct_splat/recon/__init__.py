"""From a scan to a volume. `splat.py` has the stages of the method in order."""
