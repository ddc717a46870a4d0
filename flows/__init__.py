"""Prefect flows, deployments, built-in recipes and the command line. Private."""
