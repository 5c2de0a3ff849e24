"""The steps that check, repair and transform a batch."""
