"""Helpers that know nothing of sharding."""

from shardwise._utils.devices import (
    CPU,
    as_real,
    digest,
    download,
    host_memory,
    on_device,
    upload,
    wait_for,
    widest_float,
)
from shardwise._utils.messages import format_bytes, nearest, require, suggestion
from shardwise._utils.modules import is_callable
from shardwise._utils.subclasses import Outline, bytes_of, cloned, is_wrapper, plain_parts
