"""The folder that goes on PYTHONPATH. Its modules are imported by their bare names."""
