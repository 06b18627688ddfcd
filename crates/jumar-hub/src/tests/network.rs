//! Hubs that are busy, links that break, and proxies.

use std::time::{Instant, SystemTime};

use super::*;

#[test]
fn a_busy_hub_and_a_broken_link_are_tried_again_and_the_file_is_resumed() {
    let setup = Setup::new(&[("model.safetensors", WEIGHTS)]);
    let (busy, down) = (Fault::Refuse(429, ""), Fault::Refuse(502, ""));
    let listing = [Fault::HangUp, busy, Fault::None, down, Fault::None];
    let file = [Fault::CutAt(10), Fault::HangUp, Fault::HangUp, busy, Fault::CutAt(10), down];
    setup.hub.state().script.extend(listing.into_iter().chain(file));
    assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
    assert_eq!(setup.hub.requests_with("range: bytes=10-"), 6);
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept_unless_it_is_endless() {
    let date = || httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
    let headers: [&dyn Fn() -> &'static str; _] =
        [&|| "Retry-After: 1", &|| "RateLimit: \"api\";r=0;t=1", &|| {
            format!("Retry-After: {}", date()).leak()
        }];
    for header in headers {
        let (setup, began) = (Setup::new(&FILES), Instant::now());
        setup.hub.state().script.push_back(Fault::Refuse(429, header()));
        setup.fetch(Everything).unwrap();
        assert!(began.elapsed() >= Duration::from_secs(1));
    }
    let setup = Setup::with_fault(Fault::Refuse(429, "Retry-After: 86400"));
    assert!(matches!(setup.fetch(Everything), Err(Error::Busy { .. })));
    assert_eq!(setup.hub.requests_with(""), 1);
}

#[test]
fn a_refusal_is_not_tried_again() {
    let setup = Setup::with_fault(Fault::Refuse(401, ""));
    assert!(setup.fetch(Everything).is_err());
    assert_eq!(setup.hub.requests_with(""), 1);
}

#[test]
fn requests_go_through_a_socks_proxy() {
    let (setup, proxy) = (Setup::new(&FILES), FakeHub::start(&FILES));
    proxy.state().socks = true;
    let url = format!("socks5://{}", proxy.address);
    let folder = setup.fetch_with(&[("all_proxy", &url)], None, Everything).unwrap();
    assert_eq!(weights(&folder), WEIGHTS);
    assert_eq!([setup.hub.requests_with(""), proxy.requests_with("")], [0, 2 + FILES.len()]);
}

#[test]
fn a_malformed_proxy_is_never_bypassed_and_does_not_matter_to_the_cache() {
    let setup = Setup::new(&FILES);
    let fetch = || setup.fetch_with(&[("ALL_PROXY", "gopher://127.0.0.1")], None, Everything);
    assert!(matches!(fetch(), Err(Error::BadProxy("ALL_PROXY"))));
    assert_eq!(setup.hub.requests_with(""), 0);
    setup.prefill(&FILES);
    assert_eq!(fetch().unwrap(), setup.folder());
}

/// Nothing here opens a connection.
#[test]
fn the_proxy_is_chosen_as_curl_chooses_it() {
    let chosen = |endpoint: &str, variables: &[(&str, &str)]| {
        let proxy = settings(&[&[("HF_ENDPOINT", endpoint)], variables].concat()).proxy.unwrap()?;
        (!proxy.is_no_proxy(&endpoint.parse().unwrap())).then(|| proxy.host().to_owned())
    };
    let all = [("https_proxy", "a:1"), ("HTTPS_PROXY", "b:1"), ("all_proxy", "socks5h://c")];
    for (first, host) in ["a", "b", "c"].into_iter().enumerate() {
        assert_eq!(chosen("https://hub.example", &all[first..]).unwrap(), host);
    }
    assert_eq!(chosen("https://hub.example", &[("http_proxy", "a:1")]), None);
    assert_eq!(chosen("http://hub.example", &[("http_proxy", "u:p%40@a:1")]).unwrap(), "a");

    for (host, no_proxy, direct) in [
        ("hub.example", "localhost, hub.example ", true),
        ("hub.example", "localhost .HUB.example", true),
        ("cdn.hub.example", "hub.example", true),
        ("github.example", "hub.example,", false),
        ("hub.example", "*", true),
        ("127.1.2.3:8080", "localhost, 127.0.0.0/8", true),
        ("127.1.2.3", "127.0.0.0/16,127.1.2.4", false),
        ("[::1]:8080", "::1", true),
    ] {
        let proxy = chosen(&format!("https://{host}"), &[all[0], ("no_proxy", no_proxy)]);
        assert_eq!(proxy.is_none(), direct, "{host} with {no_proxy}");
    }
}
