"""Saving and loading. docs/checkpoint-format.md describes what is stored."""
