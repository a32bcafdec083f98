"""Where the source, the detector and the voxels are."""
