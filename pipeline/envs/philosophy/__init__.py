"""Preferences between answers to a conversation, from a judge."""
