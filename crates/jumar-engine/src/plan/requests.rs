//! How the memory that the model leaves is shared between requests and the KV cache.

use jumar_graph::{Footprint, Result};
use jumar_models::Model;

use super::{Bytes, Plan};
use crate::Settings;
use crate::budget::{Budget, Modalities};

impl Plan {
    /// Adds the requests and the cache. Each first gets its least. Requests then take up to half
    /// of what is spare, the cache takes what it wants of the rest, and requests what is left.
    pub(super) fn add_requests_and_cache(
        &mut self,
        model: &Model,
        replicas: &[Footprint],
        settings: &Settings,
    ) -> Result<()> {
        let modalities = modalities(model, settings);
        let least = Budget::least(settings, self.context, modalities);
        let full = Budget::full(settings, self.context, modalities);
        let grammar_tables = model.text.vocabulary as u64 * jumar_grammar::VOCABULARY_BYTES;
        let part = self.parts.len();
        let grant = |plan: &mut Self, budget: Budget| {
            plan.budget = budget;
            plan.parts[part].bytes = Bytes(budget.bytes() + grammar_tables);
            plan.parts[part].purpose = budget.describe();
        };
        self.add("request", 0, "");
        grant(self, least);

        let (limit, mut tightest) = (self.limit.0, Self { limit: Bytes(0), ..self.clone() });
        let spare = |plan: &Self| limit.saturating_sub(plan.total().0);
        tightest.add_cache(replicas, settings)?;
        grant(self, least.grown(full, spare(&tightest) / 2));
        self.add_cache(replicas, settings)?;
        grant(self, self.budget.grown(full, spare(self)));

        self.full_budget = full;
        Ok(())
    }

    /// What to tell the operator, if requests have lower limits than a larger machine would give.
    pub fn lowered_limits(&self) -> Option<String> {
        let (limits, full) = (self.budget.describe(), self.full_budget.describe());
        (self.budget != self.full_budget).then(|| {
            format!(
                "To fit in {}, requests are limited to {limits}. More memory raises that, up to \
                 {full}.",
                self.limit
            )
        })
    }
}

fn modalities(model: &Model, settings: &Settings) -> Modalities {
    let rules = &settings.media;
    match model.vision.as_ref().map(|vision| vision.placeholders()) {
        Some((_, Some(_))) if rules.videos > 0 => Modalities::Video,
        Some(_) if rules.images > 0 => Modalities::Images,
        _ => Modalities::Text,
    }
}
