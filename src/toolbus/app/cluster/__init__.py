"""A node among others: discovery, forwarding and federation."""
