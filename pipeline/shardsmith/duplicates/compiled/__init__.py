"""The compiled loops of `dedup`. They have a folder of their own, since its files are the key of their cache."""
