"""What a lens keeps: residuals, anchors and bases. It holds no model, and is never changed."""
