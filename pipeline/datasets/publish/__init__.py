"""Turns a run or a policy into files that are fit to share, and puts them on the Hub."""
