//! `maxLinkNum`.

use std::io::Read;

use serde_json::json;

use crate::completion;
use crate::support::{ConfigFile, fixture};

#[test]
fn one_link_is_served_two_wait_and_the_next_is_refused() {
    let file = ConfigFile::new(fixture("llama"), json!({"server": {"maxLinkNum": 1}}));
    let server = file.serve(&[]);
    let holder = server.send_raw("");
    let waiting = [(); 2].map(|()| server.send(&completion(json!({}))));

    let refused = server.get("/v1/models");
    assert_eq!(refused.status, 503);
    assert!(refused.body.contains(r#""error_type":"Service Unavailable""#), "{}", refused.body);
    assert!(!server.log().contains("/v1/completions"), "they were served beside the first");

    drop(holder);
    for mut socket in waiting {
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    }
}
