"""Select, plan, execute, learn."""
