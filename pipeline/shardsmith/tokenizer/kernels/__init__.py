"""Turn texts into ids, and prove that the ids spell the texts."""
