"""Reads the parts of a task, such as its prompt and options, from the columns of a row."""
