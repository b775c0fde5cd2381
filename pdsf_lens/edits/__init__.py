"""What to do to a state. An edit is a function `(parts, step) -> new state`: see `protocol.py`."""
