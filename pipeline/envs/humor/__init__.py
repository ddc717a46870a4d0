"""Jokes in a given comic style and format."""
