"""What each stage does with gradients when the user clips, reads or steps."""
