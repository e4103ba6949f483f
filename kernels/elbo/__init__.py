"""`image_elbo`: the whole ELBO of an image from its guide parameters, draws included."""
