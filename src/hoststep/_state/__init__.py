"""What state a rule has, and how to read and conform it."""
