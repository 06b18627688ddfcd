//! Runs an op graph on the CPU.
