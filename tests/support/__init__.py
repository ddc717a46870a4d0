"""What the tests are built from: tiny models, scripted servers and ways to run commands."""
