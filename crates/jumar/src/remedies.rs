//! What to tell an operator whose plan does not fit.

use std::cmp::Reverse;

use anyhow::{Error, anyhow};
use jumar_engine::{CacheSize, HostMemory, Planned};

use crate::launch::Launch;
use crate::ranks;
use crate::settings::{Quantization, Settings};

const LEAST_CONTEXT: usize = 256;
/// No fewer than the `maxPrefillBatchSize` of most files, which may not exceed it.
const FEW_SEQUENCES: usize = 64;

/// Other settings, and the flags that lead to them.
struct Alternative {
    settings: Settings,
    flags: Vec<String>,
}

impl Launch {
    /// What is needed, what there is, and settings that would fit.
    pub fn does_not_fit(&self) -> Error {
        let plan = &self.planned.plan;
        let shortage = plan.shortage().expect("it is called only when there is one");
        let mut parts = match shortage.place {
            Some(at) => {
                vec![("weights", at.weights), ("working", at.working), ("kv_cache", at.kv_cache)]
            }
            None => plan.parts.iter().map(|part| (part.name, part.bytes)).collect(),
        };
        parts.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let largest: Vec<_> =
            parts[..3].iter().map(|(name, size)| format!("{name} {size}")).collect();
        anyhow!(
            "{shortage}\n\
             The largest parts: {}. `jumar plan` shows them all.\n\
             It would fit with:\n  {}",
            largest.join(", "),
            self.remedies().join("\n  or "),
        )
    }

    /// Changes to the flags. Each but the last has been planned and found to fit.
    pub fn remedies(&self) -> Vec<String> {
        let mut other = Alternative { settings: self.settings.clone(), flags: Vec::new() };
        if self.settings.memory.cache.is_some() {
            other.flags.push("no --kv-cache-memory-bytes".into());
        }
        let mut found = vec![self.shortened(&other)];
        let elsewhere = self.planned.plan.shortage().is_some_and(|at| at.place.is_some());
        if !elsewhere && other.settings.engine.swap.take().is_some() {
            // In the file, that is the key which turns it off.
            let in_file = self.settings.keys.get("--swap-space").is_some();
            other.flags.push(if in_file { "maxPreemptCount 0" } else { "--swap-space 0" }.into());
            found.push(self.shortened(&other));
        }
        if other.settings.engine.max_num_seqs > FEW_SEQUENCES {
            other.settings.engine.max_num_seqs = FEW_SEQUENCES;
            other.flags.push(format!("--max-num-seqs {FEW_SEQUENCES}"));
            found.push(self.shortened(&other));
        }
        if !elsewhere && other.settings.engine.media.memory.take().is_some() {
            other.flags.push("no --media-memory".into());
            found.push(self.shortened(&other));
        }
        if self.settings.compute.quantization.is_none() && !self.model.weights.is_quantized() {
            other.settings.compute.quantization = Some(Quantization::W8a8);
            other.flags.push("--quantization w8a8".into());
            found.push(self.shortened(&other));
        }
        let mib = self.planned.plan.total().0.div_ceil(1 << 20);
        let short_host = HostMemory::find().filter(|host| host.bytes.0 < mib << 20);
        let more = match short_host {
            _ if elsewhere => "a larger --tensor-parallel-size, on more devices or hosts".into(),
            None => format!("--memory-limit {mib}MiB"),
            Some(HostMemory { bytes, set_by }) => {
                // The limit that was given may be enough, on a machine that has it.
                let mib = self.settings.memory.limit.map_or(mib, |asked| mib.max(asked.0 >> 20));
                format!(
                    "--memory-limit {mib}MiB, where there is that much; {set_by} allows {bytes}"
                )
            }
        };
        // Each builds on the one before, so none is needed after one that keeps the whole context.
        let mut remedies = Vec::new();
        for (flags, context) in found.into_iter().flatten() {
            remedies.push(flags);
            if context == self.planned.plan.context {
                break;
            }
        }
        remedies.push(more);
        remedies
    }

    /// The flags of `other`, with the context halved as often as it takes to fit, and that context.
    fn shortened(&self, other: &Alternative) -> Option<(String, usize)> {
        let (mut flags, asked) = (other.flags.clone(), self.planned.plan.context);
        let backends = ranks::backends(&other.settings, &self.model).ok()?;
        let backends: Vec<_> = backends.iter().map(AsRef::as_ref).collect();
        let mut settings = other.settings.for_engine().ok()?;
        settings.cache_size = CacheSize::Fill;
        let mut fits = |&context: &usize| {
            settings.max_model_len = Some(context);
            Planned::new(&self.model, &backends, &settings).is_ok_and(|planned| planned.plan.fits())
        };
        if !fits(&asked.min(LEAST_CONTEXT)) {
            return None;
        }
        let halved =
            |&context: &usize| (context > LEAST_CONTEXT).then(|| LEAST_CONTEXT.max(context / 2));
        let context = std::iter::successors(Some(asked), halved).find(fits)?;
        flags.extend((context < asked).then(|| format!("--max-model-len {context}")));
        Some((flags.join(" and "), context))
    }
}
