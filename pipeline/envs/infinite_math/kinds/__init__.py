"""The kinds of problem, a file a topic. Each is a pure function of a `random.Random`.

To add one, list it in `levels.py`, and give the tests a second way to solve it from its text. A new
kind changes which problem a seed gives on its level.
"""
