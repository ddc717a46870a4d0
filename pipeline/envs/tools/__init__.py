"""The tools that a model may call in an episode."""
