"""Running edits: `edit_hook.py` applies them, and each of the lens's calls has a file."""
