"""Looks at every tensor at every step, and says which slots are not what they expect to be."""
