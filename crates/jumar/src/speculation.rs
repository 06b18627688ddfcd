//! Speculation that nobody asked for. It takes only what the plan can spare.

use anyhow::Result;
use jumar_config::Config;
use jumar_engine::{Pace, Speculation};
use jumar_frontend::{Planned, Settings};
use jumar_graph::{Backend, Setting};
use jumar_models::Model;

use crate::{device, tradeoff};

/// Guessing may take up to one part in so many of the KV cache.
const SPARED: usize = 8;
/// A prediction layer costs every prompt a little more than one of the model's own layers does,
/// whatever it gains. From so many layers on, that is within 3%.
const LEAST_LAYERS: usize = 40;
const ASK_FOR_LAYER: &str = r#"{"method": "mtp", "num_speculative_tokens": 3}"#;

/// Plans `model`. Under `auto` it guesses by lookup, and by its prediction layer if it has one, as
/// far as that leaves the plan much as it would be without. The note says what it goes without.
///
/// `auto` is the default only on our own kernels. Elsewhere the rows of a step change the last bits
/// of its results, so guesses that follow timing would make even a lone request unrepeatable. And in
/// a pipeline, guesses would leave all stages but one idle.
pub fn plan(
    config: &Config,
    model: &mut Model,
    backends: &[&dyn Backend],
    mut settings: Settings,
) -> Result<(Planned, Option<String>)> {
    // The cards of a rank table are not among the settings of `compute`.
    let has_cards = config.links.rank_table.is_some() && config.compute.device.is_none();
    let suits = device::likely_kernels(&config.compute).is_some()
        && !has_cards
        && config.parallel.partition.stages() == 1;
    if config.speculates_by_default && suits {
        settings.engine.speculation = Some(Speculation::AUTO);
    }
    let auto = settings.engine.speculation.take_if(|it| it.pace == Pace::Frugal);
    let mut planned = Planned::new(model, backends, &settings)?;
    if auto.is_none() || model.pooling.is_some() || !planned.plan.fits() {
        return Ok((planned, None));
    }
    settings.engine.speculation = auto;
    let plain = planned.plan.clone();
    let least_tokens = plain.cache_tokens() - plain.cache_tokens() / SPARED;
    let attempt = |model: &Model| match Planned::new(model, backends, &settings) {
        Ok(guessing) => {
            tradeoff::loss(&plain, &guessing.plan, least_tokens).map_or(Ok(guessing), Err)
        }
        Err(error) => Err(format!("the plan would fail at {error}")),
    };
    let mut without = None;
    // The layer's keys are part of a block, and a peer may have had no room for it.
    model.drafter = model.spare_drafter.take_if(|_| !config.kv_transfer.is_on);
    if model.drafter.is_some() {
        let drafting = match model.text.layers {
            LEAST_LAYERS.. => attempt(model),
            _ => Err("prompts would be read over 3% more slowly".into()),
        };
        match drafting {
            Ok(drafting) => return Ok((drafting, None)),
            Err(loss) => {
                let (flag, value) = (Setting::SpeculativeConfig.flag(), ASK_FOR_LAYER);
                without = Some(format!(
                    "The prediction layer is off, because with it {loss}. {flag} '{value}' asks for it."
                ));
            }
        }
        model.spare_drafter = model.drafter.take();
    }
    match attempt(model) {
        Ok(looking_up) => planned = looking_up,
        Err(loss) => without = Some(format!("Speculation is off, because with it {loss}.")),
    }
    Ok((planned, without))
}
