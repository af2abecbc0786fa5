"""The Optimizer class that users meet, and the decorator that makes its subclasses."""
