"""Half-precision pooling with a given K in wide windows, and wide cost volumes."""
