//! The page at `/`: a chat, beside a live view of the server.
//!
//! Its files are served as they are written, with no build step and nothing from elsewhere.

mod status;

use std::sync::Arc;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

pub use self::status::routes;
use crate::app::App;

/// The page loads and calls only its own server. With Trusted Types required and none allowed, a
/// browser refuses to parse any string as HTML, so even a mistake here could not run a model's text.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The library as it was published, after the licences that must go wherever it does.
const MARKDOWN_IT: &str = concat!(
    "/*\n",
    include_str!("assets/vendor/markdown-it/LICENSE"),
    include_str!("assets/vendor/markdown-it/BUNDLED-LICENSES"),
    "*/\n",
    include_str!("assets/vendor/markdown-it/markdown-it.esm.min.mjs"),
);

/// The path, media type and text of each file.
const ASSETS: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/page/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/page/chat.js", SCRIPT, include_str!("assets/chat.js")),
    ("/page/composer.js", SCRIPT, include_str!("assets/composer.js")),
    ("/page/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/page/gauges.js", SCRIPT, include_str!("assets/gauges.js")),
    ("/page/markdown.js", SCRIPT, include_str!("assets/markdown.js")),
    ("/page/settings.js", SCRIPT, include_str!("assets/settings.js")),
    ("/page/vendor/markdown-it.js", SCRIPT, MARKDOWN_IT),
];

/// These need no API key: they say nothing of the server, and they are what asks for the key.
pub fn assets(router: Router<Arc<App>>) -> Router<Arc<App>> {
    ASSETS.into_iter().fold(router, |router, (path, media, text)| {
        let headers = [
            (CONTENT_TYPE, media),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            // After an upgrade, no browser may pair the new page with an old script.
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
