"""Helpers that know nothing of sharding."""

from shardwise._utils.devices import (
    CPU,
    Download,
    as_real,
    as_words,
    digest,
    host_memory,
    on_device,
    upload,
    wait_for,
    widest_float,
)
from shardwise._utils.heap import live_instances
from shardwise._utils.messages import format_bytes, nearest, require, suggestion
from shardwise._utils.modules import (
    IGNORE_LIST,
    Ignored,
    holders_of,
    hook_gradient,
    is_callable,
    submodules,
)
from shardwise._utils.subclasses import Outline, bytes_of, cloned, is_wrapper, plain_parts
