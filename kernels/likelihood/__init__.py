"""`image_log_prob`: the likelihood of an image under every pattern of spots."""
