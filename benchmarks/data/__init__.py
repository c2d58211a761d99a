"""Whether rows get the right tokens, and what large files cost."""
