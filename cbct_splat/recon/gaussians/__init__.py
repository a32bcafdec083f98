"""The fit of the Gaussians."""
