"""Run any model over a data set: chunks, ranks, the schedule, graphs and checkpoints."""
