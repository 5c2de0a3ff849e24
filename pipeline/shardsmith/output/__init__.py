"""The output folder: what it holds, how a unit is published, and how a run is committed."""
