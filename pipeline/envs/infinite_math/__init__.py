"""Endless generated math problems on seven levels."""
