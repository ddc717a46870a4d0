"""Which groups teach something, and which level comes next."""
