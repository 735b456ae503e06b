"""The Lightning adapter's parts, which import no Lightning.

They lie outside `adapters.lightning`, whose import loads every installed distribution. The import
hook needs them for one distribution alone.
"""
