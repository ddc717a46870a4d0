"""The `openai` engine: any compatible chat endpoint."""
