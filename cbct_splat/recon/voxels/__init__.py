"""The voxel refinement, which takes over from the light Gaussians."""
