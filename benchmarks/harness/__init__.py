"""What the suites share: timing, inputs, readers of token files, and the tables of results."""
