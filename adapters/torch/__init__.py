"""PyTorch layers and functions."""
