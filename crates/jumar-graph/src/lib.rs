//! The op graph that models build and backends run.
