"""Gradients: reduced and held in pieces at stage 2, checked and sliced at stage 1."""
