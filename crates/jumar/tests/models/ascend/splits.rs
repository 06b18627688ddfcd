//! The splits beyond that by tensor, on several chips.

use super::{B910, BF16, P310, ROUNDED, StandIn};
use crate::ranks::balancing::skewed;
use crate::ranks::splits::words;
use crate::{bits, parity, probe, together};

#[test]
fn each_split_passes() {
    for (chip, name, split) in [
        (B910, "deepseek_v3", "-dp 2 -tp 2 -dcp 2 -ep"),
        (B910, "deepseek_v32", "-tp 2 -dcp 2"),
        (B910, "qwen3_next", "-pcp 2 -ep"),
        (P310, "qwen3_moe", "-tp 4 -dcp 2 -ep --enable-eplb"),
        (P310, "qwen3_moe", "-dp 2 -ep"),
    ] {
        let chips = StandIn::new(chip).with("DEVICES", "4");
        let tolerance = if chip == B910 { BF16 } else { ROUNDED };
        parity::check(&chips.serve(name, &words(split)), name, tolerance);
    }
}

/// The stand-in's products give a row the same bits in any batch, which a card's need not.
#[test]
fn experts_move_between_chips() {
    let (chips, model) = (StandIn::new(B910), skewed());
    let flags = [&super::SMALL[..], &words("-q w8a8 --no-enable-prefix-caching")].concat();
    let requests = [0, 1].map(|seed| probe(20, seed, 8));
    let one = chips.serve_folder(model.path(), &flags);
    let alone = requests.each_ref().map(|request| bits(&one, request));
    let moving = words("-dp 2 -ep --enable-eplb --eplb-config.step_interval 3");
    let server = chips.serve_folder(model.path(), &[&flags[..], &moving].concat());
    assert!(together(&server, &requests) == alone);
    assert!(server.metric("jumar_expert_moves_total") > 0.0);
}
