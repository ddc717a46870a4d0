"""What each command does in a run folder, from start to end."""
