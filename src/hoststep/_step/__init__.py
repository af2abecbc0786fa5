"""A step: slots, the probe that checks them, options, state, checkpoints and rollback."""
