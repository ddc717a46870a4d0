"""Count how often given letters occur in a text."""
