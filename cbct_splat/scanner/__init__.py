"""A scan, and what the scanner does to the rays: its beam, scatter, blur and noise."""
