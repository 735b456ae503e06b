"""The last folder on `sys.path` under `shardwise run`, for a package that is not installed."""
