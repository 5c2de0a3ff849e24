"""Write an output: plan the units, send them through a pipeline, and commit."""
