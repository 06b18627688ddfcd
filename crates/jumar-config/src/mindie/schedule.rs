//! `ScheduleConfig`.

use std::time::Duration;

use jumar_engine::{Bytes, Order, Policy, StageWeights, Swap};
use jumar_graph::Setting;

use super::section::Section;
use crate::Config;

/// By MindIE's number for each.
const ORDERS: [Order; 4] =
    [Order::FirstCome, Order::PreemptedLast, Order::Priority, Order::Feedback];

pub fn read(schedule: &Section, model: &Section, config: &mut Config) {
    let Config { engine, requests, .. } = config;
    let batch = schedule.number("maxBatchSize", 1..=819_200);
    // Beside a wrong batch size, only that is worth reporting.
    let most = batch.unwrap_or(if schedule.has("maxBatchSize") { usize::MAX } else { 200 });
    let within_batch = |key, range| {
        let count = schedule.number(key, range)?;
        if count > most {
            schedule.reject(key, format_args!("it must be at most maxBatchSize, which is {most}"));
        }
        Some(count)
    };
    engine.max_num_seqs = batch.unwrap_or(200);
    engine.is_max_num_seqs_given = batch.is_some();
    engine.block_size = schedule.number("cacheBlockSize", 1..=128).unwrap_or(128);
    requests.max_output_tokens = Some(schedule.number("maxIterTimes", 1..=1 << 31).unwrap_or(512));
    requests.max_n = within_batch("maxN", 1..=8192).unwrap_or(most.min(128));

    let mixed = schedule.word("templateType", &[("Standard", false), ("Mix", true)]) == Some(true);
    let tokens = schedule.number("maxPrefillTokens", 1..=1 << 22);
    engine.max_num_batched_tokens = tokens.unwrap_or(8192);
    let longest = requests.max_input_tokens.unwrap_or(0);
    if tokens.is_some_and(|tokens| tokens < longest) && !mixed {
        let least = format!("maxInputTokenLen, which is {longest}");
        let why = format!("it must be at least {least}, unless templateType is \"Mix\"");
        schedule.reject("maxPrefillTokens", why);
    }

    let space: u64 = model.number("cpuMemSize", 0..=1 << 20).unwrap_or(5);
    let swapped = within_batch("maxPreemptCount", 0..=819_200).filter(|&count| count > 0);
    if swapped.is_some() && space == 0 {
        schedule.reject("maxPreemptCount", "swapping needs a cpuMemSize above 0");
    }
    let space_bytes = Bytes(space << 30);
    engine.swap = swapped.map(|max_preempt_count| Swap { space: space_bytes, max_preempt_count });

    let orders = ["prefillPolicyType", "decodePolicyType"];
    let orders = orders.map(|key| schedule.number::<u8>(key, 0..=3).unwrap_or(0));
    let prefills = within_batch("maxPrefillBatchSize", 0..=819_200).unwrap_or(most.min(50));
    let delay = schedule.number("maxQueueDelayMicroseconds", 500..=1_000_000).unwrap_or(5000);
    let stage_weights = stage_weights(schedule, mixed);
    engine.policy = Policy {
        max_prefills: (prefills > 0).then_some(prefills),
        // Each is a way to gather prompts, and MindIE uses one or the other.
        queue_delay: Duration::from_micros(if stage_weights.is_some() { 0 } else { delay }),
        stage_weights,
        prefill_order: ORDERS[usize::from(orders[0])],
        decode_order: ORDERS[usize::from(orders[1])],
    };

    let shown = &mut config.server.deployment;
    (shown.cpu_mem_size, shown.policy_types) = (space, orders);
    config.origins.set(Setting::MaxNumSeqs, schedule.origin("maxBatchSize"));
    config.origins.set(Setting::MaxNumBatchedTokens, schedule.origin("maxPrefillTokens"));
    config.origins.set(Setting::BlockSize, schedule.origin("cacheBlockSize"));
    config.origins.set(Setting::SwapSpace, model.origin("cpuMemSize"));
    schedule.harmless(&[
        "templateName",
        "maxFirstTokenWaitTime",
        "prefillExpectedTime",
        "decodeExpectedTime",
        "dynamicBatchSizeEnable",
        "bufferResponseEnabled",
        "prefillChunkSize",
        "maxNumPartialPrefills",
        "maxLongPartialPrefills",
        "longPrefillTokenThreshold",
        "enableSplit",
        "enablePrefixCache",
        "splitChunkTokens",
        "splitType",
        "splitStartType",
        "splitStartBatchSize",
        "policyType",
    ]);
}

/// As in MindIE, prefill is weighed against decode only where the two take turns.
fn stage_weights(schedule: &Section, mixed: bool) -> Option<StageWeights> {
    let weights = StageWeights {
        prefill: schedule.number("prefillTimeMsPerReq", 0..=1000).unwrap_or(150),
        decode: schedule.number("decodeTimeMsPerReq", 0..=1000).unwrap_or(50),
    };
    let policy = schedule.number::<u8>("stageSelectPolicy", 0..=2);
    if policy == Some(2) {
        schedule.ignore("stageSelectPolicy 2");
    }
    let weighed = schedule.switch("supportSelectBatch") == Some(true) || policy == Some(1);
    if weighed && mixed {
        schedule.ignore("supportSelectBatch beside templateType Mix");
    }
    (weighed && !mixed).then_some(weights)
}
