//! Why a request gets no answer, in each protocol's own shape.

use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::error::Error;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Llama,
    OpenAi,
    /// OpenAI's newer protocol has the same errors, and other streams.
    Responses,
    Anthropic,
    Ollama,
}

impl Protocol {
    pub fn of_path(path: &str) -> Self {
        let mut names = path.split('/').skip(1);
        match (names.next(), names.next()) {
            (Some("api"), _) => Self::Ollama,
            (Some("v1"), Some("messages")) => Self::Anthropic,
            (Some("v1"), Some("responses")) | (Some("responses"), _) => Self::Responses,
            (Some("v1" | "chat" | "embeddings"), _) => Self::OpenAi,
            _ => Self::Llama,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// The tokens of a prompt that is too long, and of the context.
    exceeded: Option<(usize, usize)>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        // A message may quote the request, at any length.
        let message = format!("{message:.1000}", message = message.to_string());
        Self { status, message, exceeded: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn busy(cause: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}: try again later"))
    }

    /// Trying again helps only if it was other requests that took the memory.
    pub fn outgrown() -> Self {
        let message = "the answer outgrew the memory for replies: stream it, or ask for less";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn too_large(what: impl Display) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{what}: shorten it, or raise --max-body or --memory"),
        )
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn closing() -> Self {
        Self::busy("the server is shutting down")
    }

    /// Its `type`, as llama-server names it.
    pub fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            _ if self.exceeded.is_some() => "exceed_context_size_error",
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            500 => "server_error",
            503 => "unavailable_error",
            _ => "invalid_request_error",
        }
    }

    pub fn json(&self, protocol: Protocol) -> Value {
        let kind = match (protocol, self.status.as_u16()) {
            (Protocol::Llama, _) => self.kind(),
            (_, 400) => "invalid_request_error",
            (Protocol::Anthropic, 413) => "request_too_large",
            (Protocol::Anthropic, 500) => "api_error",
            (Protocol::Anthropic, 503) => "overloaded_error",
            _ => self.kind(),
        };
        let mut error = json!({"message": self.message, "type": kind});
        if let Some((tokens, context)) = self.exceeded {
            (error["n_prompt_tokens"], error["n_ctx"]) = (tokens.into(), context.into());
        }
        match protocol {
            Protocol::Llama => error["code"] = self.status.as_u16().into(),
            Protocol::OpenAi | Protocol::Responses => {
                error["param"] = Value::Null;
                error["code"] = self.exceeded.map(|_| "context_length_exceeded").into();
            }
            Protocol::Anthropic => {
                if let Some((tokens, context)) = self.exceeded {
                    // Agents look for these very words, and then shorten the conversation.
                    let words = format!("prompt is too long: {tokens} tokens > {context} maximum");
                    error["message"] = format!("{words}; {}", self.message).into();
                }
                return json!({"type": "error", "error": error});
            }
            Protocol::Ollama => error = error["message"].take(),
        }
        json!({ "error": error })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::ContextExceeded { tokens, context } => {
                Self { exceeded: Some((tokens, context)), ..Self::invalid(error) }
            }
            Error::BudgetTooSmall { task, .. } => {
                Self::too_large(format!("the server has too little memory to {task}"))
            }
            Error::InvalidInput(_) | Error::Unsupported(_) | Error::Template(_) => {
                Self::invalid(error)
            }
            Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::OutOfMemory => {
                Self::busy("the memory for requests is full")
            }
            _ => Self::internal(error),
        }
    }
}

/// Returns a 400, with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::serve::failure::Failure::invalid(format!($($message)*)))
    };
}
pub(super) use refuse;
