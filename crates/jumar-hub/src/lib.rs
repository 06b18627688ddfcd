//! Turns a folder name or a Hugging Face id into a folder.
