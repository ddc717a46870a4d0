"""Stored rollouts in the formats that other trainers read. Start at export.py."""
