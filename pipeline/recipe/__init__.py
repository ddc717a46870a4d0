"""Recipes: their fields, and how files, flags and a stored run combine into one."""
