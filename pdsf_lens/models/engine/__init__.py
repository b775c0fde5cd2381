"""The plain engine: batches, the key-value cache, decoding and replay, with opaque callbacks."""
