"""The user's parameters, and which rank owns which of their elements."""

from shardwise._params.buckets import Bucket, Slot
from shardwise._params.layout import Entry, flat_layout
from shardwise._params.models import Holders, Models
from shardwise._params.options import OPTION_NAMES, SIXTEEN_BIT, Options, Stage, check_clip_limit
from shardwise._params.parameters import Groups, Parameters, State, listed, parameters_of
from shardwise._params.validation import (
    can_be_copied,
    check_parameters,
    is_dense,
    is_distributed,
    memory_order,
    overlaps,
)
from shardwise._params.weights.parameter import is_sharded
from shardwise._params.weights.store import changing_shards, sharded_models, store_of, stores_of
from shardwise._params.weights.weight import Weight, weight_of
