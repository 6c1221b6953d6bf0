"""Many runs at once: sweeps, searches, statistics and reports."""
