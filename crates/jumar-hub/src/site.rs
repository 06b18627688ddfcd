//! The hubs that models can come from.

/// Where models come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    HuggingFace,
    ModelScope,
}

impl Site {
    pub fn endpoint_variable(self) -> &'static str {
        match self {
            Self::HuggingFace => "HF_ENDPOINT",
            Self::ModelScope => "MODELSCOPE_ENDPOINT",
        }
    }

    pub fn token_variable(self) -> &'static str {
        match self {
            Self::HuggingFace => "HF_TOKEN",
            Self::ModelScope => "MODELSCOPE_API_TOKEN",
        }
    }
}
