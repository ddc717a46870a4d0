"""The kinds of problem, a file a topic. Each is a pure function of a `random.Random`."""
