"""Each measure takes a cloud and yields its observed curves, then those of its controls."""
