"""Scripts that measure or count what `pacx bench` does not."""
