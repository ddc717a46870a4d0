"""The trainer. Its only input is Parquet files, and its output is a policy folder."""
