"""Files that Atropos wrote, as a run."""
