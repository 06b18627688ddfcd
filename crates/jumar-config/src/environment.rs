//! The environment's variables.

use std::collections::HashMap;

use anyhow::{Result, anyhow};

use crate::Config;

/// A process's environment variables, collected from their names and values.
#[derive(Default)]
pub struct Environment(HashMap<String, String>);

impl<S: Into<String>> FromIterator<(S, S)> for Environment {
    fn from_iter<I: IntoIterator<Item = (S, S)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Environment {
    /// The value of the variable `name` exactly as it was set, even if it is empty.
    pub(crate) fn verbatim(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The value of the variable `name`, trimmed. An empty one counts as not set.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.verbatim(name).map(str::trim).filter(|value| !value.is_empty())
    }

    /// Applies the variables that count with or without MindIE's file.
    pub(crate) fn apply(&self, config: &mut Config) -> Result<()> {
        const VISIBLE: &str = "ASCEND_RT_VISIBLE_DEVICES";
        if let Some(ids) = self.get(VISIBLE) {
            let parsed: Result<_, _> = ids.split(',').map(|id| id.trim().parse()).collect();
            config.compute.visible_npus =
                parsed.map_err(|_| anyhow!("{VISIBLE}: {ids:?} is not a list such as 0,1"))?;
        }
        if let Some(hosts) = self.get("ALLOWED_MEDIA_DOMAINS_ENV") {
            let access = &mut config.requests.media.access;
            access.domains = hosts.split(',').map(|host| host.trim().to_owned()).collect();
        }
        // Whoever set this for vLLM does not expect an open server.
        config.api_keys.listed.extend(self.get("VLLM_API_KEY").map(String::from));
        Ok(())
    }
}
