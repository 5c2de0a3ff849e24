"""Turn ids into folded text and words, so that documents can be compared whatever their case and punctuation."""
