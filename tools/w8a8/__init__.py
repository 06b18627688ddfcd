"""Holds a running server to the arithmetic of W8A8 checkpoints."""
