"""`forward_backward`: sum over the paths of a hidden chain, for the fit and for kinetics."""
