"""Checks that the libraries which agents are built on work unchanged."""
