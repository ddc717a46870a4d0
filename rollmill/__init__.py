"""rollmill: sample once, keep everything, train many times."""
