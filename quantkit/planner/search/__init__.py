"""Look for good choices, by building candidates and running them."""
