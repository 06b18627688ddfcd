//! The HTTP interfaces of jumar.
