"""Where the tensors of a slot live, and what must hold of their memory."""
