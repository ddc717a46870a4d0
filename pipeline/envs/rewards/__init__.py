"""The terms of `env.rewards` and `env.shaping`, and the verdict that they give together."""
