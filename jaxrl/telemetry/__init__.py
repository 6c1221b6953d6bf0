"""The logs, the sinks that follow them and the monitor. Nothing here knows about RL."""
