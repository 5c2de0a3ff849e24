"""An output folder: its manifest, its writer and its reader."""
