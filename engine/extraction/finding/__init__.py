"""What a movie shows by itself: its spots, the targets, the drift and the channels' mapping."""
