"""A fit together with the model in memory: making one, recognising the model, and running it."""
