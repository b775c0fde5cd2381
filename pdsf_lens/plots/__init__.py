"""Numbers in, a Plotly figure or HTML out. Nothing here shows a figure or changes a setting."""

from .print_size import for_paper

__all__ = ["for_paper"]
