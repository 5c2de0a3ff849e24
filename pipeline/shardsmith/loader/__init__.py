"""`Loader`: the batches of a packed output, by training step."""
