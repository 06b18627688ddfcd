//! What to tell an operator whose plan does not fit.

use std::cmp::Reverse;

use anyhow::{Error, anyhow};
use jumar_config::{Config, Origin, Quantization};
use jumar_engine::{CacheSize, HostMemory};
use jumar_frontend::Planned;
use jumar_graph::Setting;

use crate::launch::{Launch, engine_settings};
use crate::{companions, ranks};

const LEAST_CONTEXT: usize = 256;
/// No fewer than the `maxPrefillBatchSize` of most files, which may not exceed it.
const FEW_SEQUENCES: usize = 64;
/// Enough to keep a card busy. Guides give several times as many, and a step's buffers grow with them.
const FEW_TOKENS: usize = 4096;

/// Another config, and the changes to flags or keys that lead to it.
struct Alternative {
    config: Config,
    changes: Vec<String>,
}

impl Launch {
    /// What is needed, what there is, and settings that would fit.
    pub fn does_not_fit(&self) -> Error {
        let plan = &self.planned.plan;
        let shortage = plan.shortage().expect("it is called only when there is one");
        let mut parts = match shortage.device {
            Some(at) => {
                vec![("weights", at.weights), ("working", at.working), ("kv_cache", at.kv_cache)]
            }
            None => plan.parts.iter().map(|part| (part.name, part.bytes)).collect(),
        };
        parts.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let largest: Vec<_> =
            parts[..3].iter().map(|(name, size)| format!("{name} {size}")).collect();
        // Unlike a flag or a key, a variable is easily overlooked.
        let cause = match self.config.origins.of(Setting::GpuMemoryUtilization) {
            Origin::Variable(name) => {
                format!("\n{name} sets the share of memory that may be used.")
            }
            _ => String::new(),
        };
        anyhow!(
            "{shortage}{cause}\n\
             The largest parts: {}. `jumar plan` shows them all.\n\
             It would fit with:\n  {}",
            largest.join(", "),
            self.remedies().join("\n  or "),
        )
    }

    /// Changes to flags or keys. Each but the last has been planned and found to fit.
    pub fn remedies(&self) -> Vec<String> {
        let name = |setting| self.config.origins.name(setting);
        let mut other = Alternative { config: self.config.clone(), changes: Vec::new() };
        if self.config.memory.cache.is_some() {
            other.changes.push(format!("no {}", name(Setting::KvCacheMemoryBytes)));
        }
        let mut found = vec![self.shortened(&other)];
        let elsewhere = self.planned.plan.shortage().is_some_and(|at| at.device.is_some());
        if !elsewhere && other.config.engine.swap.take().is_some() {
            // In the file, that is the key which turns it off.
            let in_file = self.config.origins.key(Setting::SwapSpace).is_some();
            other.changes.push(if in_file { "maxPreemptCount 0" } else { "--swap-space 0" }.into());
            found.push(self.shortened(&other));
        }
        if !elsewhere && other.config.engine.store.memory.take().is_some() {
            other.changes.push("--kv-offloading-size 0".into());
            found.push(self.shortened(&other));
        }
        // The file's key may not be below its `maxInputTokenLen`.
        let is_flag = self.config.origins.key(Setting::MaxNumBatchedTokens).is_none();
        if elsewhere && is_flag && self.planned.plan.step_tokens > FEW_TOKENS {
            other.config.engine.max_num_batched_tokens = FEW_TOKENS;
            other.changes.push(format!("{} {FEW_TOKENS}", name(Setting::MaxNumBatchedTokens)));
            found.push(self.shortened(&other));
        }
        if other.config.engine.max_num_seqs > FEW_SEQUENCES {
            other.config.engine.max_num_seqs = FEW_SEQUENCES;
            other.changes.push(format!("{} {FEW_SEQUENCES}", name(Setting::MaxNumSeqs)));
            found.push(self.shortened(&other));
        }
        if !elsewhere && other.config.requests.media.memory.take().is_some() {
            other.changes.push("no --media-memory".into());
            found.push(self.shortened(&other));
        }
        if self.config.compute.quantization.is_none() && !self.model.weights.is_quantized() {
            for (scheme, name) in [(Quantization::W8a8, "w8a8"), (Quantization::W4a8, "w4a8")] {
                other.config.compute.quantization = Some(scheme);
                other.changes.push(format!("--quantization {name}"));
                found.push(self.shortened(&other));
                other.changes.pop();
            }
        }
        let mib = self.planned.plan.total().0.div_ceil(1 << 20);
        let short_host = HostMemory::find().filter(|host| host.bytes.0 < mib << 20);
        let more = match short_host {
            _ if elsewhere => {
                format!("a larger {}, on more devices or hosts", name(Setting::TensorParallelSize))
            }
            None => format!("--memory-limit {mib}MiB"),
            Some(HostMemory { bytes, set_by }) => {
                // The limit that was given may be enough, on a machine that has it.
                let mib = self.config.memory.limit.map_or(mib, |asked| mib.max(asked.0 >> 20));
                format!(
                    "--memory-limit {mib}MiB, where there is that much; {set_by} allows {bytes}"
                )
            }
        };
        // Each builds on the one before, so none is needed after one that keeps the whole context.
        let mut remedies = Vec::new();
        for (changes, context) in found.into_iter().flatten() {
            remedies.push(changes);
            if context == self.planned.plan.context {
                break;
            }
        }
        remedies.push(more);
        remedies
    }

    /// The changes of `other`, with the context halved as often as it takes to fit, and that context.
    fn shortened(&self, other: &Alternative) -> Option<(String, usize)> {
        let (mut changes, asked) = (other.changes.clone(), self.planned.plan.context);
        let backends = ranks::backends(&other.config, &self.model).ok()?;
        let backends: Vec<_> = backends.iter().map(AsRef::as_ref).collect();
        let mut settings = engine_settings(&other.config, &self.model).ok()?;
        settings.resources.cache_size = CacheSize::Fill;
        settings.resources.other_models = companions::memory_of(&self.companions);
        let mut fits = |&context: &usize| {
            settings.engine.max_model_len = Some(context);
            Planned::new(&self.model, &backends, &settings).is_ok_and(|planned| planned.plan.fits())
        };
        if !fits(&asked.min(LEAST_CONTEXT)) {
            return None;
        }
        let halved =
            |&context: &usize| (context > LEAST_CONTEXT).then(|| LEAST_CONTEXT.max(context / 2));
        let context = std::iter::successors(Some(asked), halved).find(fits)?;
        let name = self.config.origins.name(Setting::MaxModelLen);
        changes.extend((context < asked).then(|| format!("{name} {context}")));
        Some((changes.join(" and "), context))
    }
}
