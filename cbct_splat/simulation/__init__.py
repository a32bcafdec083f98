"""Scans of analytic phantoms, made without the Gaussian projector."""
