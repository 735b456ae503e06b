"""Adapters that give other libraries' interfaces on top of shardwise's core."""
