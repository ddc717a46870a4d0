"""The path of a group, from its request to its stored rows."""
