"""What `import deepspeed` finds in the child processes of one that has called `install`."""

from shardwise.adapters.deepspeed._install import take_the_name

take_the_name()
