"""Environments that compile: one file for each suite, and what they share."""
