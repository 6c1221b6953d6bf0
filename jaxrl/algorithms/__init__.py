"""One file for each algorithm, and the pieces they share."""
