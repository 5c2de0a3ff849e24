"""Outputs as people look at them: `show` and `report`."""
