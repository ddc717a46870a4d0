"""The stages of a round. Each reads what the folder has, and does only what is missing."""
