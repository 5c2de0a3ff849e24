"""Find the input files, and read each kind of them as batches of rows."""
