//! `/openapi.json`. A route is declared together with its description, so none can lack one, and
//! the schemas come from the types that its bodies are read into and written from.

mod operation;
mod schemas;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::handler::Handler;
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

pub use self::operation::{Operation, about};
use crate::app::App;
use crate::respond;

/// A router that can describe itself.
#[derive(Default)]
pub struct Routes {
    router: Router<Arc<App>>,
    described: Vec<Described>,
}

struct Described {
    method: &'static str,
    path: String,
    operation: Operation,
    keyed: bool,
}

impl Routes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn get<T: 'static>(
        self,
        path: &str,
        handler: impl Handler<T, Arc<App>>,
        operation: Operation,
    ) -> Self {
        self.route("get", path, get(handler), operation)
    }

    pub fn post<T: 'static>(
        self,
        path: &str,
        handler: impl Handler<T, Arc<App>>,
        operation: Operation,
    ) -> Self {
        self.route("post", path, post(handler), operation)
    }

    fn route(
        mut self,
        method: &'static str,
        path: &str,
        handler: MethodRouter<Arc<App>>,
        operation: Operation,
    ) -> Self {
        // OpenAPI has no parameter that spans segments.
        let template = path.replace("{*", "{");
        self.described.push(Described { method, path: template, operation, keyed: false });
        self.map(|router| router.route(path, handler))
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.described.extend(other.described);
        self.map(|router| router.merge(other.router))
    }

    /// For what the description does not show, such as layers and fallbacks.
    pub fn map(self, change: impl FnOnce(Router<Arc<App>>) -> Router<Arc<App>>) -> Self {
        Self { router: change(self.router), ..self }
    }

    /// Says of the routes so far that they ask for the API key, if there is one.
    pub fn keyed(mut self) -> Self {
        self.described.iter_mut().for_each(|route| route.keyed = true);
        self
    }

    /// The routes, and `/openapi.json` to describe them as a proxy publishes them under `root_path`.
    pub fn finish(self, root_path: Option<&str>) -> Router<Arc<App>> {
        let mut document = self.document();
        if let Some(url) = root_path {
            document["servers"] = json!([{"url": url}]);
        }
        let document = Bytes::from(document.to_string());
        self.router.route("/openapi.json", get(async move || respond::json(document)))
    }

    fn document(&self) -> Value {
        let mut paths = json!({});
        for Described { method, path, operation, keyed } in &self.described {
            let described = &mut paths[path][method];
            *described = operation.to_json(method, path);
            if *keyed {
                described["security"] = json!([{"key": []}, {}]);
            }
        }
        let key = "One of the server's API keys. A server that has none asks for none.";
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "jumar",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "The routes of this listener.",
            },
            "paths": paths,
            "components": {
                "securitySchemes": {
                    "key": {"type": "http", "scheme": "bearer", "description": key},
                },
                "responses": {"Error": operation::error()},
            },
        })
    }
}
