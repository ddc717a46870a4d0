"""Makes a run of files that Atropos wrote. Start at importer.py."""
