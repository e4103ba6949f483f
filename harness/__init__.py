"""What both tests/ and bench/ use, so that neither imports the other. It is not in the wheel."""
