"""What each command does, without Prefect. The command line, flows and Python API call these."""
