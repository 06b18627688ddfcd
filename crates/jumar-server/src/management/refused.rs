//! MindIE's routes for features that are not here. A 404 would look like a wrong port.

use axum::http::{StatusCode, Uri};
use axum::routing::any;

use crate::error::{ApiError, shorten};
use crate::openapi::Routes;

pub const CLUSTER: &str = "the protocol of MindIE's C++ controller is not supported; use the Python \
    coordinator of mindie-motor, with deploy_mode cpcd_separate";

pub const ON_INFERENCE: &[(&str, &str)] = &[("/dresult", CLUSTER)];
pub const ON_MANAGEMENT: &[(&str, &str)] = &[
    ("/v1/role/{*role}", CLUSTER),
    ("/v2/role/{*role}", CLUSTER),
    ("/v1/engine-server/{*command}", CLUSTER),
];

pub fn routes(paths: &[(&str, &'static str)]) -> Routes {
    paths.iter().fold(Routes::new(), |routes, &(path, reason)| {
        let refuse = async move |uri: Uri| {
            let message = format!("{}: {reason}", shorten(uri.path()));
            ApiError::unread(StatusCode::NOT_IMPLEMENTED, message)
        };
        routes.map(|router| router.route(path, any(refuse)))
    })
}
