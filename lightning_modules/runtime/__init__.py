"""What surrounds a job: its processes, signals, locks and console."""
