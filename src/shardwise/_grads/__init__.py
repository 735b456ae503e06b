"""Gradients: backward hooks, their reduction, and what `p.grad` stands for."""
