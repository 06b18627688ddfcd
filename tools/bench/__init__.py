"""Measures jumar beside other engines, and against the machine's limits."""
