//! From an HTTP request, past the guard, to its adapter.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::failure::{Failure, Protocol, Result};
use super::fields::Fields;
use super::log::Record;
use super::memory::Lease;
use super::reply::{self, Handled, Response};
use super::{
    Server, about, anthropic, embeddings, llama, metrics, ollama, openai, page, responses,
};

type Adapter = fn(&Server, Fields) -> Result<Handled>;

enum Route {
    /// It needs no key.
    Health,
    Get(fn(&Server) -> Value),
    Text(fn(&Server) -> String),
    Post(Adapter),
}

fn route(path: &str) -> Option<Route> {
    Some(match path {
        "/health" | "/v1/health" => Route::Health,
        "/props" => Route::Get(about::props),
        "/status" => Route::Get(page::status),
        "/metrics" => Route::Text(metrics::text),
        "/completion" | "/completions" => Route::Post(llama::completion),
        "/infill" => Route::Post(llama::infill),
        "/tokenize" => Route::Post(llama::tokenize),
        "/detokenize" => Route::Post(llama::detokenize),
        "/apply-template" => Route::Post(llama::apply_template),

        "/v1/models" | "/models" => Route::Get(about::models),
        "/v1/chat/completions" | "/chat/completions" => Route::Post(openai::chat),
        "/v1/completions" => Route::Post(openai::completion),
        "/v1/responses" | "/responses" => Route::Post(responses::create),
        "/v1/responses/input_tokens" => Route::Post(responses::count_tokens),
        "/v1/embeddings" | "/embeddings" => Route::Post(embeddings::openai),
        _ if path.starts_with("/v1/models/") => Route::Get(about::model),

        "/v1/messages" => Route::Post(anthropic::create),
        "/v1/messages/count_tokens" => Route::Post(anthropic::count_tokens),

        // Ollama's clients look for these very words.
        "/" => Route::Text(|_| "Ollama is running".into()),
        "/api/version" => Route::Get(|_| json!({"version": about::OLLAMA_VERSION})),
        "/api/tags" => Route::Get(about::tags),
        "/api/ps" => Route::Get(about::running),
        "/api/show" => Route::Post(about::show),
        "/api/generate" => Route::Post(ollama::generate),
        "/api/chat" => Route::Post(ollama::chat),
        "/api/embed" => Route::Post(embeddings::ollama),
        "/api/embeddings" => Route::Post(embeddings::ollama_single),
        _ => return None,
    })
}

pub async fn respond(server: &Arc<Server>, mut request: Request<Incoming>) -> Response {
    let protocol = Protocol::of_path(request.uri().path());
    let record = server.log.record(request.method(), request.uri().path());
    let headers = request.headers();
    let origin = server.guard.check_host(headers).and_then(|()| server.guard.check_origin(headers));
    let outcome = match &origin {
        Ok(Some(_)) if request.method() == Method::OPTIONS => Ok(preflight(&request)),
        Ok(_) => dispatch(server, &mut request, protocol, &record).await,
        Err(failure) => Err(failure.clone()),
    };
    // A client that is still sending would see its connection reset, and not our answer.
    if outcome.as_ref().is_err_and(|failure| failure.status != StatusCode::REQUEST_TIMEOUT) {
        let discard = async { while let Some(Ok(_)) = request.body_mut().frame().await {} };
        let _ = tokio::time::timeout(server.timeout, discard).await;
    }
    let outcome = outcome.inspect_err(|failure| record.fail(failure));
    let mut response = outcome.unwrap_or_else(|failure| reply::failure(&failure, protocol));
    record.set_status(response.status());
    if let Ok(Some(origin)) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    response
}

fn preflight(request: &Request<Incoming>) -> Response {
    let mut response = reply::text(String::new());
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    if let Some(asked) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    }
    response
}

async fn dispatch(
    server: &Arc<Server>,
    request: &mut Request<Incoming>,
    protocol: Protocol,
    record: &Arc<Record>,
) -> Result<Response> {
    let (path, method) = (request.uri().path(), request.method());
    // The page holds nothing secret, and is where a browser's user types the key.
    if (path, method) == ("/", &Method::GET)
        && server.has_page
        && page::is_wanted(request.headers())
    {
        return Ok(page::response());
    }
    let route = route(path);
    if !matches!(route, Some(Route::Health)) {
        server.guard.check_key(request.headers())?;
    }
    let Some(route) = route else {
        return Err(Failure::new(StatusCode::NOT_FOUND, format!("nibmul has no route {path}")));
    };
    let adapter = match (route, method) {
        (Route::Health, &Method::GET | &Method::HEAD) => {
            return reply::json(about::health(server)?, &server.memory);
        }
        (Route::Get(page), &Method::GET | &Method::HEAD) => {
            return reply::json(page(server), &server.memory);
        }
        (Route::Text(page), &Method::GET | &Method::HEAD) => return Ok(reply::text(page(server))),
        (Route::Post(adapter), &Method::POST) => adapter,
        _ => {
            let message = format!("{path} does not take {method}");
            return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, message));
        }
    };
    let late = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
    let reading = tokio::time::timeout(server.timeout, read_body(server, request.body_mut()));
    let body = reading.await.map_err(late)??;

    // The runtime has one thread for this, so one request at a time uses the room for text.
    let shared = server.clone();
    let prepared = tokio::task::spawn_blocking(move || {
        let prepared = prepare(&shared, adapter, body);
        shared.release_freed_memory();
        prepared
    });
    match prepared.await.map_err(Failure::internal)?? {
        Handled::Ready(response) => Ok(response),
        Handled::Pending(pending) => pending.respond(server, protocol, record).await,
        Handled::Embeddings(batch) => batch.respond(server, record).await,
    }
}

fn prepare(server: &Server, adapter: Adapter, (body, _lease): (Vec<u8>, Lease)) -> Result<Handled> {
    adapter(server, Fields::parse(&body, server.limits.json_bytes())?)
}

async fn read_body(server: &Server, incoming: &mut Incoming) -> Result<(Vec<u8>, Lease)> {
    let (mut body, mut lease) = (Vec::new(), server.memory.empty_lease());
    while let Some(frame) = incoming.frame().await {
        let Ok(bytes) = frame.map_err(Failure::invalid)?.into_data() else { continue };
        if body.len() + bytes.len() > server.limits.body {
            let limit = server.limits.body;
            return Err(Failure::too_large(format!("the body is over the limit of {limit} bytes")));
        }
        // A vector grows by doubling.
        lease.grow(2 * bytes.len())?;
        body.extend_from_slice(&bytes);
    }
    Ok((body, lease))
}
