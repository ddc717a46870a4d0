"""Each command's flags and help. Nothing heavy is imported here."""
