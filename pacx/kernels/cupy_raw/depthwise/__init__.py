"""Depthwise convolution and pooling of many channels, with a stored K and any window."""
