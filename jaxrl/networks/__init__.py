"""Torsos, heads, action distributions and normalisers: pure functions of arrays."""
