"""`theta_probs`: which spot, if any, is the specific one. Its maths is `elbo.spots`."""
