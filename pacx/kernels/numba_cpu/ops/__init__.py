"""Compiled code that does the arithmetic, on blocks that `pack` has put in scratch."""
