//! What the probes and the status routes say, and to whom.

use serde_json::json;

use super::{Management, TRITON, speaking};
use crate::support::{call, eventually};
use crate::{completion, list, llama, roomy};

const PROBES: [&str; 4] =
    ["/v2/health/live", "/v2/health/ready", "/v2/models/tiny/ready", "/health/timed-600"];
const REPORTS: [&str; 5] =
    ["/v2/models/tiny/getSlotCount", "/v1/config", "/v1/status", "/v2/status", "/metrics-json"];

#[test]
fn probes_need_no_key_and_neither_they_nor_reports_are_on_the_inference_port() {
    let management = Management::new();
    let flags = ["--management-port", &management.0, "--api-key", "sesame"];
    let server = llama(&speaking("mindie", &flags));
    let key = [["authorization", "Bearer sesame"]];
    for (paths, without_key) in [(&PROBES[..], 200), (&REPORTS[..], 401)] {
        for path in paths {
            let on_inference = call(&server.address, "GET", path, &key, b"").status;
            let statuses = [&[][..], &key].map(|headers| management.get(path, headers).status);
            assert_eq!((statuses, on_inference), ([without_key, 200], 404), "{path}");
        }
    }
    for path in ["/", "/generate", "/generate_stream", "/infer", "/v1/tokenizer", TRITON] {
        server.post(path, &json!({})).flat_error(401, "Unauthorized");
    }
}

#[test]
fn the_reports_follow_the_load() {
    let server = roomy(&speaking("mindie", &["--max-num-seqs", "1"]));
    let slots = || server.get("/v2/models/tiny/getSlotCount").ok();
    let idle = slots();
    assert_eq!((&idle["total_slots"], &idle["free_slots"]), (&json!(1), &json!(1)));

    let clients = [(); 3].map(|()| server.send(&completion(json!({"max_tokens": 190_000}))));
    let resource = eventually("one to run and two to wait", || {
        let resource = server.get("/v2/status").ok()["resource"].take();
        (resource["runningRequestNum"] == 1 && resource["waitingRequestNum"] == 2)
            .then_some(resource)
    });
    assert!(resource["availBlockNum"].as_u64() < resource["totalNpuBlockNums"].as_u64());
    assert_eq!([&resource["availSlotsNum"], &slots()["free_slots"]], [0, 0]);
    let figures = server.get("/metrics-json").ok();
    let values: Vec<_> = list(&figures["result"]).iter().map(|figure| &figure["value"]).collect();
    assert_eq!(values[2..4], ["2", "1"]);

    // With the only slot taken, a probe that needs a token fails, and one that does not passes.
    server.get("/health/timed-1").flat_error(500, "Incomplete Generation");
    assert_eq!(server.get("/health").status, 200);
    drop(clients);
    eventually("all to be free", || (slots() == idle).then_some(()));
    assert_eq!(server.get("/health/timed-600").ok(), json!({"status": "healthy"}));
}
