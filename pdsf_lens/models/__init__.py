"""The only code that touches TransformerLens. It runs opaque callbacks and knows no PDSF.

TransformerLens itself is imported when a model is first loaded or wrapped, not before.
"""
