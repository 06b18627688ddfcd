//! The environment's variables.

use std::collections::HashMap;

use anyhow::{Result, anyhow};

use super::Settings;

/// The variables that are set and not empty.
#[derive(Default)]
pub struct Environment(HashMap<String, String>);

impl Environment {
    pub fn of_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self(std::env::vars_os().filter_map(text).collect())
    }

    #[cfg(test)]
    pub fn of(variables: &[(&str, &str)]) -> Self {
        Self(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Applies the variables that count with or without MindIE's file.
    pub fn apply(&self, settings: &mut Settings) -> Result<()> {
        const VISIBLE: &str = "ASCEND_RT_VISIBLE_DEVICES";
        if let Some(ids) = self.get(VISIBLE) {
            let parsed: Result<_, _> = ids.split(',').map(|id| id.trim().parse()).collect();
            settings.compute.visible_npus =
                parsed.map_err(|_| anyhow!("{VISIBLE}: {ids:?} is not a list such as 0,1"))?;
        }
        if let Some(hosts) = self.get("ALLOWED_MEDIA_DOMAINS_ENV") {
            let access = &mut settings.engine.media.access;
            access.domains = hosts.split(',').map(|host| host.trim().to_owned()).collect();
        }
        // Whoever set this for vLLM does not expect an open server.
        settings.server.api_key = self.get("VLLM_API_KEY").map(Into::into);
        Ok(())
    }
}
