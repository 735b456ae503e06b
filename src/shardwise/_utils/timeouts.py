"""Every timeout of the core, in seconds, with its reason.

Any wait that is not listed here lasts as long as the process group's own timeout. Read these as
`timeouts.NAME` where they are used, so that a test can patch them in one place.
"""

# After these a rank takes a slower route to the same result.

# A gradient hook on a CPU blocks the host, while the rank that it waits for may be in a collective
# of the model's own that needs this one. After this long it leaves its buckets to the end of
# backward. A hook on a GPU asks the other rank at this interval, and goes on only if that is so.
BACKWARD_HOOK = 2.0
# At stage 3, for the other ranks to negotiate a gather or a write. Ranks in step come far sooner.
# A rank that runs alone waits only once, and then reads remotely or keeps its full copy.
NEGOTIATION = 1.0
# The same, for a rank with so many written weights that going on alone could run out of memory.
URGENT_WRITE = 60.0
# For the other ranks to make the same read of a gradient or of the state. The first is for a script
# that has never read remotely, and so probably reads on all ranks. After that a rank waits about as
# long as the remote read would take: the second, plus the bytes at the given rate.
FIRST_COLLECTIVE_READ = 1.0
COLLECTIVE_READ = 0.02
REMOTE_READ_BYTES_A_SECOND = 1e9
# For ranks of one host to connect their local sockets. All have just passed a sync point, so a
# longer silence means that one has failed. They then use gloo.
LOCAL_CONNECT = 30.0
# For the ranks to connect the control channel, from the barrier at which all were present. They
# then send control messages through the device.
CONNECT = 30.0
# A rank that waits to be called looks this often whether another has failed.
ACCEPT = 0.1
# For a caller to send its secret, which a rank does at once. Any other is turned away.
GREETING = 5.0

# After these a rank raises.

# For any sign of life from the rank that a remote read asks. Its thread answers whatever the script
# is doing, so only a stall takes this long. A rank that has ended waits as long for a request.
REMOTE_SILENCE = 60.0
# For the other ranks to join a rare collective call, such as a save. The rank that makes one alone
# by mistake is nearly always rank 0, and so is the rank that comes late for a good reason. Hence
# only rank 0 and ranks that were interrupted use this limit.
STORE_BARRIER = 60.0

# These bound how long a process or its files stay.

# Rank 0 may host the c10d store, so it stays this long for the others to read a result from it.
STORE_HOST_LINGER = 10.0
# For the shard server's thread to leave torch before the interpreter ends. It only needs to be
# scheduled.
SERVER_THREAD_END = 1.0
# In an object store, a save's staged index may be on its way into place, and that cannot be called
# off. After this long, the save that staged it is taken for dead.
STAGED_SAVE = 24 * 3600.0
