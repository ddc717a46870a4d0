"""What the sampler and the trainer share: a model, its chat format, and prefix trees."""
