"""What `import deepspeed` finds in the child processes of one that has called `install`."""

from shardwise.adapters.deepspeed._install import take_the_name

if __name__ == "deepspeed":  # not when a tool imports every module of shardwise
    take_the_name()
