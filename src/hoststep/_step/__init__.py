"""Takes a step: builds the slots, and runs their passes."""
