"""The `openai` engine through the batch API: requests go in waves, and take hours to come back."""
