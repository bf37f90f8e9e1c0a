"""Reports on many runs at once: a row for each, and the totals over them."""
