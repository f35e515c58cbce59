"""What a call means, whoever runs it: its geometry, its operands, and the checks on both."""
