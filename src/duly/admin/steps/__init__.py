"""Jobs that last: showing their steps, children and signals, and sending them a signal."""
