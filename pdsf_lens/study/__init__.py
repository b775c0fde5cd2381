"""Models × prompt sets in one folder: resumable, spread over processes, and compared on a page."""
