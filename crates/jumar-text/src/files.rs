//! Reading a model folder, where most files are optional and some were saved on Windows.

use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// A file's text, or `None` if there is no such file. A byte order mark may select UTF-16.
pub fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Error::in_file(path, error)),
    };
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(Some(text.into_owned())),
        (_, encoding, true) => {
            Err(Error::in_file(path, format_args!("it is not valid {}", encoding.name())))
        }
    }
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

/// The `model_type` in the folder's `config.json`.
pub fn model_type(folder: &Path) -> Result<Option<String>, Error> {
    #[derive(Deserialize)]
    struct Model {
        model_type: Option<String>,
    }

    Ok(read_json::<Model>(&folder.join("config.json"))?.and_then(|model| model.model_type))
}
