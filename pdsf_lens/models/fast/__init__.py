"""The fast paths. Each gives the plain engine's results, and `choice.py` decides between them."""
