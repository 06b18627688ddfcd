//! What a default that nobody asked for may cost the plan.

use jumar_engine::Plan;

/// It may take up to one part in so many of the memory for requests.
const SPARED: u64 = 8;

/// What the `plain` plan would lose by becoming `changed`, if that is more than it can spare. The KV
/// cache must keep `least_tokens`.
pub fn loss(plain: &Plan, changed: &Plan, least_tokens: usize) -> Option<String> {
    let requests = |plan: &Plan| plan.clone().requests().bytes.0;
    let (before, after) = (plain.cache_tokens(), changed.cache_tokens());
    Some(if !changed.fits() {
        format!("it would need {}", changed.total())
    } else if changed.context < plain.context {
        format!("the context would be only {} tokens", changed.context)
    } else if changed.sequences < plain.sequences {
        format!("only {} sequences would run at once", changed.sequences)
    } else if after < least_tokens {
        format!("the KV cache would hold {after} tokens rather than {before}")
    } else if requests(changed) < requests(plain) - requests(plain) / SPARED {
        "requests would have less memory".into()
    } else {
        return None;
    })
}
