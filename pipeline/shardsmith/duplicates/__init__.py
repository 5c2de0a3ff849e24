"""`dedup`: find exact and near copies, and verify each against the document that is kept."""
