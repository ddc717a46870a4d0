"""Decides whether a reply's final answer equals a gold answer."""
