"""Numbers in, a Plotly figure or HTML out. Nothing here shows a figure or changes a setting."""
