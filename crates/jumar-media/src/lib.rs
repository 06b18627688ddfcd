//! Fetches and decodes images and video within limits.
