"""The method itself, on tensors alone. Start with `fit_and_split.py`."""
