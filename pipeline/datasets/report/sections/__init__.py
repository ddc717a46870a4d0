"""The page's sections: what the policy learned, what was sampled, and what it cost."""
