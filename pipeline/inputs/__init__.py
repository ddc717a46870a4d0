"""Reads the user's files and Hub datasets as rows. Start at `source` and `rows`."""
