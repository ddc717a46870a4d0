"""Runs untrusted programs under bubblewrap."""
