"""A run as a Hugging Face dataset, or a policy as a model. Start at publish.py."""
