"""Thin translations from the interfaces that people already use onto the one core."""
