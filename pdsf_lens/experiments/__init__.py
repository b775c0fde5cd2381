"""Whole experiments: they join prompts, models, geometry and edits, and return results."""
