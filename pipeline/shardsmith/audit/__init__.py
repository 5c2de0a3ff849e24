"""`verify` and `doctor`: look for faults in shards and tokenizers, and name their remedies."""
