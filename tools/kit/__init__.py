"""One file that builds, checks and times jumar on a machine with an NVIDIA card and no network."""
