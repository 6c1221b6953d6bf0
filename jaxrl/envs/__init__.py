"""One small interface to environments, an adapter for each suite, and drawing."""
