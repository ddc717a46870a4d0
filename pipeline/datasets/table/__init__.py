"""A run as the table that its tasks came from, with the answers or the pass rates."""
