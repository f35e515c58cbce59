"""Half-precision pooling in wide windows, and wide cost volumes."""
