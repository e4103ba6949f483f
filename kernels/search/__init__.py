"""`match_spots`: matched filters that find the likeliest spot in each image."""
