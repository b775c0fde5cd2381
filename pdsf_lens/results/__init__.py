"""Typed results: a tidy frame, a summary, figures, a notebook display, and a file. No model."""
