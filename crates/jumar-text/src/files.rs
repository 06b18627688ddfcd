//! Reading a model folder, where most files are optional and some were saved on Windows.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::Error;

/// A file's text without its byte order mark, or `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let mut text = match std::fs::read_to_string(path) {
        Ok(text) => text,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Error::in_file(path, error)),
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(Some(text))
}

/// A JSON file's value, or `None` if there is no such file. Errors name the file and the field.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    read_text(path)?
        .map(|text| {
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
                .map_err(|error| Error::in_file(path, error))
        })
        .transpose()
}
