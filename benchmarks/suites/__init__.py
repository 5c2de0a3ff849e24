"""The measurements. Each module is named for what it measures."""
