"""One model's findings and verdicts as an HTML page."""
