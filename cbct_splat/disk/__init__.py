"""What stays on disk during a job: projections, large arrays and checkpoints."""
