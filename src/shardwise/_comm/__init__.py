"""How ranks talk: process groups, the control channel, remote reads, and transports for data."""
