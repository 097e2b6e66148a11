"""Predicts peak memory by rehearsing training on tensors that have sizes but no data."""
