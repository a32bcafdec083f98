"""Projections of voxels and of Gaussians, and filtered back-projection, on any back end."""
