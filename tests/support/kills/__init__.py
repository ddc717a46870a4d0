"""Kills a command at named steps, resumes it, and checks its run folder each time.

A `Campaign` runs a scenario's command through the `Launcher`, and applies the checks.
"""
