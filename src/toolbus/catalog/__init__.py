"""What the servers offer: one index, its names, versions and search."""
