"""The run folder: journal, sealed Parquet, manifest, and reading them back."""
