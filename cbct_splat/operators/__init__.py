"""Linear and differentiable maps between objects and pixels, on any back end."""
