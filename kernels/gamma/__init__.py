"""`keyed_gamma`: Gamma draws that depend on a key and an index alone."""
