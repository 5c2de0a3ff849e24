"""What every layer shares: the batch, the ledger, the recipe, errors and results."""
