"""Materials, spectra, and the curve of materials that the Gaussians choose from."""
