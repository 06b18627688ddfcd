//! Decides which tokens run next and where their keys and values live.
