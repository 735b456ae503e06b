"""What `import deepspeed` finds. The adapter takes this module's place."""

if __name__ == "deepspeed":  # not when a tool imports every module of shardwise
    __import__("_shardwise_imports").adapter("deepspeed._install").take_the_name()
