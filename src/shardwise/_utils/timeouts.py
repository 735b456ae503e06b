"""Every timeout of the core, in seconds, with its reason.

Any wait that is not listed here lasts as long as the process group's own timeout. Read these as
`timeouts.NAME` where they are used, so that a test can patch them in one place.
"""

# Before a rank that waits asks the missing one what keeps it. Ranks in step come sooner. A reader
# asks early, since scripts often read on one rank alone.
ASK = 0.25
ASK_IN_READ = 0.02
# For the answer, which a thread gives unless the script holds the GIL; and between two questions.
ANSWER = 1.0
# Before a rank warns that it is still waiting.
WARNING = 60.0

# After these a rank takes a slower route to the same result.

# For a rank that is only late, as far as its answers show. It may yet be waiting for this one in a
# way that they do not, such as for a file. A large read waits longer, by its bytes at this rate.
LATE_RANK = 5.0
REMOTE_READ_BYTES_A_SECOND = 1e9
# The same where all ranks nearly always come, and the slower route is costly: in a pass that
# trains, and before a rank keeps many written weights unsharded.
LATE_RANK_IN_TRAINING = 60.0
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

# These bound how long a process or its files stay.

# Rank 0 may host the c10d store, so it stays this long for the others to read a result from it.
STORE_HOST_LINGER = 10.0
# For the shard server's thread to leave torch before the interpreter ends. It only needs to be
# scheduled.
SERVER_THREAD_END = 1.0
# In an object store, a save's staged index may be on its way into place, and that cannot be called
# off. After this long, the save that staged it is taken for dead.
STAGED_SAVE = 24 * 3600.0
