"""Holds a running server to its promises under long load and at large sizes."""
