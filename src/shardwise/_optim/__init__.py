"""The optimizer: its step, the inner optimizer that updates this rank's pieces, and the state."""
