"""Fitting, splitting and measuring: tensors in, tensors out, with no model in sight."""
