"""The optimizer. Start at `step.py`."""
