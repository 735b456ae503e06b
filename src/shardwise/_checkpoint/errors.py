"""The error that saving and loading raise."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit what it is loaded into."""
