"""Makes a new run from others, in which every removed row says why. Start at curate.py."""
