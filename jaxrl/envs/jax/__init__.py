"""An adapter for each suite of environments."""
