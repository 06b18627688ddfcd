"""Development tools. Run them from the repository root: `python -m tools.parity.check`."""
