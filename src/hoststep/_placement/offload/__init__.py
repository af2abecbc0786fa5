"""Weights on a device, with their state and their update on the host. Start at pipeline.py."""
