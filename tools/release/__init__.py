"""Builds and checks the archives and wheels of a release."""
