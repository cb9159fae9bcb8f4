"""Where secrets come from, and how they are written into requests."""
