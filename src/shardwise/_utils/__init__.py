"""Helpers that know nothing of sharding."""

from shardwise._utils.devices import CPU, as_real, download, on_device, upload, widest_float
from shardwise._utils.messages import nearest, require, suggestion
