"""Arrays and trees: random streams, exact sums, batches and traced programs."""
