"""Predicts memory and time by rehearsing training on tensors that have sizes but no data."""
