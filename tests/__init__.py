"""A real package, so that no installed one named `tests` hides the shared helpers."""
