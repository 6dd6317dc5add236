"""Discovery and federation."""
