"""Measure each channel's camera in the movie itself, and make the channels' pixels alike."""
