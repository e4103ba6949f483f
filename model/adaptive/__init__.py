"""The adaptive model: the spots of cosmos, with learned priors and frames linked in time."""
