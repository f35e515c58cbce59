"""Pooling of a few channels, ordinary or transposed, with K only in registers."""
