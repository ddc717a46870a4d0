"""The rows of `make bench`. Each module has `measure(repeats) -> Iterator[Row]`."""
