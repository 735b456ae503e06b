"""How ranks talk: process groups, the control channel, remote reads, and transports for data."""

from shardwise._comm.average import average_sparse, average_tensors_
from shardwise._comm.channel import OutOfStepError, PeerError, named, peer_errors
from shardwise._comm.control import (
    WISHES,
    Meeting,
    broadcast_object,
    comparing,
    describe,
    fingerprint,
    gather_objects,
    meet,
    out_of_step,
)
from shardwise._comm.flat import FlatView, broadcast_bytes, broadcast_tensors
from shardwise._comm.group import Group, GroupOrMesh
from shardwise._comm.host_links import speed_up_meetings
from shardwise._comm.lane import is_capturing, lend, run_aside
from shardwise._comm.ranks import (
    Ranks,
    for_a_thread,
    is_cut_short,
    is_interrupted,
    polls,
    rendezvous,
)
from shardwise._comm.reads import ReadError, Source
from shardwise._comm.route import TRANSPORTS, Route, Transports
from shardwise._comm.scheme import (
    Level,
    Partition,
    Scheme,
    position_of,
    read_scheme,
    read_shard_groups,
    subgroup,
)
from shardwise._comm.transport import Bounds, Sum, Waits, run
