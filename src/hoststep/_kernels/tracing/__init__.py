"""Runs a rule on stand-ins for its tensors and numbers, and records what it computes."""
