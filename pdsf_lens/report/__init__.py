"""One model's report: `measure` runs the experiments, `judge` the claims, and `render` the page."""
