"""`image_evidence`: how well each state of a target explains one image, spots integrated out."""
