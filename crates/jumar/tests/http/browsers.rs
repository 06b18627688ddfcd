//! What a browser meets: the page, `/openapi.json` and CORS. tools/page runs the page itself.

use serde_json::{Value, json};

use crate::support::{CHAT, Reply, Server, call, eventually, fixture, jumar};
use crate::{chat, llama};

const APP: &str = "http://localhost:3000";

#[test]
fn the_page_is_open_under_a_strict_policy_and_its_figures_need_the_key() {
    let server = llama(&["--api-key", "sesame", "--max-num-seqs", "3"]);
    let page = server.get("/");
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");

    // Everything that the page names or imports is here.
    let mut wanted: Vec<_> = quoted(&page.body, "page/").collect();
    let mut next = 0;
    while let Some(name) = wanted.get(next) {
        let file = server.get(&format!("/page/{name}"));
        assert_eq!(file.status, 200, "{name}");
        wanted.extend(quoted(&file.body, "./"));
        next += 1;
    }
    assert!(wanted.iter().any(|name| name == "markdown.js"), "{wanted:?}");

    server.get("/page/status").error(401);
    let key = [["authorization", "Bearer sesame"]];
    call(&server.address, "POST", CHAT, &key, chat(json!({})).to_string().as_bytes()).ok();
    let status = eventually("the tokens to be counted", || {
        let status = call(&server.address, "GET", "/page/status", &key, b"").ok();
        (status["generated_tokens"] == 8).then_some(status)
    });
    assert_eq!((&status["slots"], &status["max_images"]), (&json!(3), &json!(0)));
    assert_eq!(status["plan"][0]["name"], "weights");
}

/// The rest of each string in `text` that starts with `prefix`.
fn quoted<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = String> + 'a {
    text.split('"').filter_map(move |piece| piece.strip_prefix(prefix).map(String::from))
}

#[test]
fn openapi_describes_routes_that_exist_with_schemas_that_resolve() {
    let server = llama(&[]);
    let document = server.get("/openapi.json").ok();
    assert!(!document.to_string().contains("#/components/schemas"), "a type was left unexpanded");
    let paths = document["paths"].as_object().unwrap();
    assert!(!paths.contains_key("/stopService"));
    for (path, methods) in paths {
        for (method, operation) in methods.as_object().unwrap() {
            let path = path.replace(['{', '}'], "");
            let reply = call(&server.address, &method.to_uppercase(), &path, &[], b"");
            assert!(reply.status != 405 && !reply.body.contains("route not found"), "{path}");
            assert_eq!(method == "post", operation.get("requestBody").is_some(), "{path}");
        }
    }

    let body = &paths[CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"];
    assert_eq!(body["required"], json!(["messages"]));
    let fields = &body["properties"];
    assert_eq!(fields["temperature"]["type"], json!(["number", "null"]));
    assert_ne!(fields["messages"]["items"]["properties"]["role"], Value::Null);
}

fn preflight(server: &Server, origin: &str) -> Reply {
    let headers = [
        ["origin", origin],
        ["access-control-request-method", "POST"],
        ["access-control-request-headers", "authorization,content-type"],
    ];
    call(&server.address, "OPTIONS", CHAT, &headers, b"")
}

fn allowed<'a>(reply: &'a Reply, what: &str) -> Option<&'a str> {
    reply.headers.get(format!("access-control-allow-{what}")).map(|value| value.to_str().unwrap())
}

#[test]
fn only_the_origins_that_are_listed_may_call() {
    assert_eq!(allowed(&preflight(&llama(&[]), APP), "origin"), None);

    let origins = r#"["HTTP://localhost:3000/", "https://app.example:443"]"#;
    let server = llama(&["--allowed-origins", origins, "--api-key", "sesame"]);
    for origin in [APP, "https://app.example"] {
        let reply = preflight(&server, origin);
        assert_eq!((reply.status, allowed(&reply, "origin")), (200, Some(origin)));
        assert_eq!(allowed(&reply, "headers"), Some("authorization,content-type"));
        assert_eq!(allowed(&reply, "credentials"), None);
    }
    assert_eq!(allowed(&preflight(&server, "http://localhost:3001"), "origin"), None);

    // The key is still needed, and the page may read that it is.
    let reply = call(&server.address, "GET", "/v1/models", &[["origin", APP]], b"");
    assert_eq!((reply.status, allowed(&reply, "origin")), (401, Some(APP)));
}

/// The status of a chat that is sent with these headers.
fn status(server: &Server, headers: &[[&str; 2]]) -> u16 {
    call(&server.address, "POST", CHAT, headers, chat(json!({})).to_string().as_bytes()).status
}

#[test]
fn without_a_key_a_page_of_another_origin_cannot_generate() {
    let server = llama(&[]);
    assert_eq!(status(&server, &[["origin", &format!("http://{}", server.address)]]), 200);
    for origin in ["https://elsewhere.example", APP, "http://127.0.0.1:1", "null"] {
        assert_eq!(status(&server, &[["origin", origin]]), 403, "{origin}");
    }
    assert_eq!(server.metric("request_received_total"), 1.);

    let listed = llama(&["--allowed-origins", APP]);
    assert_eq!(preflight(&listed, APP).status, 200);
    let statuses = [APP, "http://localhost:3001"].map(|page| status(&listed, &[["origin", page]]));
    assert_eq!(statuses, [200, 403]);
    assert_eq!(status(&llama(&["--allowed-origins", "*"]), &[["origin", APP]]), 200);
}

#[test]
fn without_a_key_only_local_and_listed_names_reach_the_server() {
    let rebound = [["host", "rebound.example:8000"], ["origin", "http://rebound.example:8000"]];
    let server = llama(&["--allowed-origins", "*"]);
    for host in ["localhost:8000", "LOCALHOST", "app.localhost", "[::1]:8000", "10.0.0.7"] {
        assert_eq!(status(&server, &[["host", host]]), 200, "{host}");
    }
    for host in ["localhost.example", "127.0.0.1.example", "notlocalhost", "localhost@a.example"] {
        assert_eq!(status(&server, &[["host", host]]), 403, "{host}");
    }
    let error = call(&server.address, "GET", "/v1/models", &rebound[..1], b"").error(403);
    assert!(error["message"].as_str().unwrap().ends_with("--allowed-hosts"), "{error}");

    // A proxy passes its own name on as the host, or replaces it by ours.
    let proxied = llama(&["--allowed-hosts", "LLM.example:8443,other.example"]);
    let page = ["origin", "https://llm.example:8443"];
    assert_eq!(status(&proxied, &[["host", "llm.example"], page]), 200);
    assert_eq!([status(&proxied, &[page]), status(&proxied, &rebound)], [200, 403]);
    assert_eq!(status(&llama(&["--allowed-hosts", "*"]), &rebound), 200);
    let key = ["authorization", "Bearer sesame"];
    assert_eq!(status(&llama(&["--api-key", "sesame"]), &[rebound[0], ["origin", APP], key]), 200);

    let mut command = jumar();
    command.arg("serve").arg(fixture("llama")).args(["--allowed-hosts", "https://llm.example"]);
    let refusal = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(refusal.contains("--allowed-hosts https://llm.example: a host is"), "{refusal}");
}
