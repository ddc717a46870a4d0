"""A run as one HTML page that works offline: findings, charts and sampled groups."""
