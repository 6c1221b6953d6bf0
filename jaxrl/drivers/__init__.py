"""Running the core: in compiled chunks, against Python environments, or on several machines."""
