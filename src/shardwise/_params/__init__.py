"""The user's parameters, and which rank owns which of their elements."""
