"""Communication between ranks: process groups, sync points, and the transports that move data."""
