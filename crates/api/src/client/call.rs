//! One request, from its description to its answer.

use std::fmt::Display;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use muster_model::Index;
use muster_model::job::skipping_unknown_keys;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::io::ReaderStream;

use super::{Chunks, Client, Error, root_cause};
use crate::exec;

/// How long the agent may take to start an answer, and again to finish it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a blocking query is held. It has to be well short of [`ANSWER_TIMEOUT`].
const BLOCKING_WAIT: &str = "60s";
const MAX_ANSWER_BYTES: usize = 2 << 30;
const MAX_REFUSAL_BYTES: usize = 1 << 20;
const UPLOAD_PIECE_BYTES: usize = 256 << 10;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Reply<T> {
    pub value: T,
    /// The last change that the answer takes in.
    pub index: Index,
    /// Where the next page starts, if there is one.
    pub next_token: Option<String>,
}

/// A request whose answer is a `T`.
#[must_use = "nothing is sent until the call is awaited"]
pub struct Call<T> {
    client: Client,
    method: Method,
    /// The path and the query.
    target: String,
    body: Result<Bytes, Arc<serde_json::Error>>,
    answer: PhantomData<fn() -> T>,
}

impl<T> Clone for Call<T> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            method: self.method.clone(),
            target: self.target.clone(),
            body: self.body.clone(),
            answer: PhantomData,
        }
    }
}

impl<T> Call<T> {
    /// `path` is what follows `/v1/`; each element is escaped.
    pub(super) fn new(client: &Client, method: Method, path: &[&str]) -> Self {
        let mut target = String::from("/v1");
        for element in path {
            target.push('/');
            target.extend(utf8_percent_encode(element, ESCAPED));
        }
        let call = Self {
            client: client.clone(),
            method,
            target,
            body: Ok(Bytes::new()),
            answer: PhantomData,
        };
        call.optional("namespace", client.namespace.as_ref())
            .optional("region", client.region.as_ref())
    }

    /// `target` is a path and perhaps a query, both escaped already. What the query sets wins over the client's own.
    pub fn to_target(client: &Client, method: Method, target: &str) -> Self {
        let query = target.split_once('?').map_or("", |(_, query)| query);
        let lacks = |name| {
            query
                .split('&')
                .all(|pair| pair.split('=').next() != Some(name))
        };
        let call = Self {
            client: client.clone(),
            method,
            target: target.into(),
            body: Ok(Bytes::new()),
            answer: PhantomData,
        };
        call.optional(
            "namespace",
            client.namespace.as_ref().filter(|_| lacks("namespace")),
        )
        .optional("region", client.region.as_ref().filter(|_| lacks("region")))
    }

    pub(super) fn body<B: Serialize>(mut self, body: &B) -> Self {
        let json = serde_json::to_vec(body);
        self.body = json.map(Bytes::from).map_err(Arc::new);
        self
    }

    /// Sends this as the body, as it is.
    pub fn text(mut self, text: String) -> Self {
        self.body = Ok(text.into());
        self
    }

    /// Adds a query parameter.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        let value = value.to_string();
        let value = utf8_percent_encode(&value, ESCAPED);
        self.target += &format!("{separator}{name}={value}");
        self
    }

    pub fn optional(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    /// Holds the answer until something has changed since `index`, or for a minute. 0 does not wait.
    pub(super) fn after(self, index: Index) -> Self {
        self.with("index", index).with("wait", BLOCKING_WAIT)
    }

    /// Keeps the answer as JSON, with every field that the agent sent.
    pub fn raw(self) -> Call<serde_json::Value> {
        Call {
            client: self.client,
            method: self.method,
            target: self.target,
            body: self.body,
            answer: PhantomData,
        }
    }

    /// Gives the answer piece by piece, for as long as it lasts. Silence is not timed.
    pub async fn stream(self) -> Result<Chunks, Error> {
        Ok(Chunks::new(self.send().await?.into_body()))
    }

    /// Sends a file as the body, piece by piece. That is not timed, as the file may have any size.
    pub async fn upload(self, file: std::fs::File) -> Result<(), Error> {
        let pieces = ReaderStream::with_capacity(tokio::fs::File::from(file), UPLOAD_PIECE_BYTES);
        let sent = self.send_with(HeaderMap::new(), Some(Body::from_stream(pieces)));
        sent.await.map(drop)
    }

    /// Gives the answer whatever its status. `headers` replace the client's own. Nothing is timed.
    pub async fn exchange(
        self,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> Result<Response<Chunks>, Error> {
        Ok(self
            .transmit(headers, Some(body.into()))
            .await?
            .map(Chunks::new))
    }

    /// Turns the connection into a session with a command.
    pub async fn converse(self) -> Result<(exec::Sender, exec::Receiver), Error> {
        let response = in_time(self.send_with(exec::request_headers(), None)).await??;
        let connected = exec::connected(hyper::upgrade::on(response)).await;
        connected.map_err(|error| Error::Broken(root_cause(&error)))
    }

    async fn send(self) -> Result<Response<Incoming>, Error> {
        self.send_with(HeaderMap::new(), None).await
    }

    async fn transmit(
        self,
        headers: HeaderMap,
        upload: Option<Body>,
    ) -> Result<Response<Incoming>, Error> {
        let Client {
            http,
            address,
            token,
            ..
        } = self.client;
        let mut request = Request::builder()
            .method(self.method)
            .uri(format!("{address}{}", self.target))
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = token {
            request = request.header("X-Nomad-Token", token);
        }
        let mut request = request
            .body(upload.unwrap_or(self.body.map_err(Error::Body)?.into()))
            .map_err(Error::Request)?;
        request.headers_mut().extend(headers);
        http.request(request).await.map_err(|error| {
            let cause = root_cause(&error);
            if super::is_about_tls(&error) {
                Error::Handshake { address, cause }
            } else if error.is_connect() {
                Error::Unreachable { address, cause }
            } else {
                Error::Broken(cause)
            }
        })
    }

    /// An answer that is no success is an error.
    async fn send_with(
        self,
        headers: HeaderMap,
        upload: Option<Body>,
    ) -> Result<Response<Incoming>, Error> {
        let response = self.transmit(headers, upload).await?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = read_all(response.into_body(), MAX_REFUSAL_BYTES).await?;
        let message = match String::from_utf8_lossy(&body).trim() {
            "" => status.canonical_reason().unwrap_or("refused").to_owned(),
            message => message.to_owned(),
        };
        Err(Error::Refused { status, message })
    }
}

impl<T: DeserializeOwned> Call<T> {
    /// The answer with what its headers say. Awaiting the call itself gives only the value.
    pub async fn reply(self) -> Result<Reply<T>, Error> {
        let (head, body) = in_time(self.send()).await??.into_parts();
        let header = |name| Some(String::from_utf8_lossy(head.headers.get(name)?.as_bytes()));
        let body = read_all(body, MAX_ANSWER_BYTES).await?;
        let json: &[u8] = if body.is_empty() { b"null" } else { &body };
        Ok(Reply {
            value: skipping_unknown_keys(|| serde_json::from_slice(json))
                .map_err(|error| Error::Answer(error.to_string()))?,
            index: header("X-Nomad-Index")
                .and_then(|index| index.parse().ok())
                .unwrap_or(0),
            next_token: header("X-Nomad-NextToken")
                .filter(|token| !token.is_empty())
                .map(String::from),
        })
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for Call<T> {
    type Output = Result<T, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { Ok(self.reply().await?.value) })
    }
}

async fn in_time<F: Future>(future: F) -> Result<F::Output, Error> {
    let outcome = tokio::time::timeout(ANSWER_TIMEOUT, future).await;
    outcome.map_err(|_| Error::TimedOut(ANSWER_TIMEOUT))
}

async fn read_all(body: Incoming, limit: usize) -> Result<Bytes, Error> {
    let body = in_time(Limited::new(body, limit).collect()).await?;
    Ok(body
        .map_err(|error| Error::Broken(root_cause(&*error)))?
        .to_bytes())
}
