"""Compare runs from their folders alone: reading, grouping, curves, plots, tables and a page."""
