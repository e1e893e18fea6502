//! Downloading over HTTP and HTTPS, to a file that has no name until it has passed its checksum.

use std::fs::File;
use std::io::Seek;
use std::path::Path;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, header};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::TryStreamExt;
use md5::{Digest, Md5};
use muster_model::job::Artifact;
use percent_encoding::percent_decode_str;
use ring::digest;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use url::Url;

use super::{MAX_BYTES, Source};
use crate::web::{self, Trust};

const MAX_REDIRECTS: usize = 10;
const MAX_SILENCE: Duration = Duration::from_mins(2);
const MAX_CHECKSUM_FILE_BYTES: usize = 1 << 20;

pub(super) async fn download(
    source: &Source,
    artifact: &Artifact,
    scratch: &Path,
) -> Result<File, String> {
    let mut checksum = match source.option("checksum") {
        Some(written) => Some(Checksum::expected(written.trim(), source, artifact).await?),
        None => None,
    };
    let unwritable = |error| format!("cannot store it: {error}");
    let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(scratch).map_err(unwritable)?);
    let mut chunks = get(&source.url, source, artifact).await?.into_data_stream();
    let mut length = 0;
    while let Some(chunk) = patiently(chunks.try_next())
        .await?
        .map_err(|error| format!("the download broke off: {error}"))?
    {
        length += chunk.len() as u64;
        if length > MAX_BYTES {
            return Err(format!("it is longer than {MAX_BYTES} bytes"));
        }
        checksum
            .iter_mut()
            .for_each(|checksum| checksum.update(&chunk));
        file.write_all(&chunk).await.map_err(unwritable)?;
    }
    file.flush().await.map_err(unwritable)?;
    checksum.map(Checksum::verify).transpose()?;
    let mut file = file.into_std().await;
    file.rewind().map_err(unwritable)?;
    Ok(file)
}

async fn patiently<F: Future>(future: F) -> Result<F::Output, String> {
    timeout(MAX_SILENCE, future)
        .await
        .map_err(|_| format!("the server sent nothing for {MAX_SILENCE:?}"))
}

/// The artifact's headers and credentials go only to its source's own origin.
async fn get(url: &Url, source: &Source, artifact: &Artifact) -> Result<Body, String> {
    let trust = Trust {
        skip_verification: artifact.insecure(),
        server_name: None,
    };
    let mut url = url.clone();
    for _ in 0..=MAX_REDIRECTS {
        let mut request = Request::new(Body::empty());
        if url.origin() == source.url.origin() {
            *request.headers_mut() = headers(&source.url, artifact)?;
        }
        let response = patiently(web::send(&url, request, trust)).await??;
        let status = response.status();
        match response
            .headers()
            .get(header::LOCATION)
            .filter(|_| status.is_redirection())
        {
            Some(location) => {
                let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
                let next =
                    next.map_err(|error| format!("it redirects to no valid URL: {error}"))?;
                if url.scheme() == "https" && next.scheme() != "https" {
                    return Err("it redirects away from HTTPS".into());
                }
                url = next;
            }
            None if status.is_success() => return Ok(response.into_body()),
            None => return Err(format!("the server answered {status}")),
        }
    }
    Err(format!("it redirects more than {MAX_REDIRECTS} times"))
}

fn headers(url: &Url, artifact: &Artifact) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let basic = format!(
        "Basic {}",
        STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>())
    );
    let basic = (login != ":").then_some((header::AUTHORIZATION.as_str(), basic.as_str()));
    let own = artifact
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in basic.into_iter().chain(own) {
        let pair = HeaderName::try_from(name)
            .ok()
            .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        let (name, value) = pair.ok_or_else(|| format!("header {name:?} is not valid in HTTP"))?;
        headers.insert(name, value);
    }
    Ok(headers)
}

struct Checksum {
    expected: String,
    hasher: Hasher,
}

enum Hasher {
    Md5(Md5),
    Sha(Box<digest::Context>),
}

impl Checksum {
    /// Takes `kind:digits`, or `file:URL` for a list such as `sha256sum` writes.
    async fn expected(written: &str, source: &Source, artifact: &Artifact) -> Result<Self, String> {
        let (kind, digits) = written.split_once(':').unwrap_or(("", written));
        if kind != "file" {
            return Self::new(digits)
                .ok_or_else(|| "its checksum is not one of MD5, SHA-1, SHA-256 or SHA-512".into());
        }
        let problem = |problem| format!("its checksum file: {problem}");
        let url = Url::parse(digits).map_err(|error| problem(error.to_string()))?;
        let body = get(&url, source, artifact).await.map_err(problem)?;
        let list = to_bytes(body, MAX_CHECKSUM_FILE_BYTES)
            .await
            .map_err(|error| problem(error.to_string()))?;
        let wanted = source.file_name();
        let entry = |line: &str| {
            let (digits, name) = line
                .trim()
                .split_once(char::is_whitespace)
                .unwrap_or((line.trim(), &wanted));
            let name = name.trim_start_matches([' ', '*']).rsplit('/').next()?;
            Self::new(digits).filter(|_| name == wanted)
        };
        let found = String::from_utf8_lossy(&list)
            .trim_start_matches('\u{feff}')
            .lines()
            .find_map(entry);
        found.ok_or_else(|| problem(format!("it has no line for {wanted:?}")))
    }

    /// Each kind has a length of its own.
    fn new(digits: &str) -> Option<Self> {
        let sha = |algorithm| Hasher::Sha(Box::new(digest::Context::new(algorithm)));
        let hasher = match digits.len() {
            32 => Hasher::Md5(Md5::new()),
            40 => sha(&digest::SHA1_FOR_LEGACY_USE_ONLY),
            64 => sha(&digest::SHA256),
            128 => sha(&digest::SHA512),
            _ => return None,
        };
        Some(Self {
            expected: digits.to_lowercase(),
            hasher,
        })
    }

    fn update(&mut self, bytes: &[u8]) {
        match &mut self.hasher {
            Hasher::Md5(hasher) => hasher.update(bytes),
            Hasher::Sha(hasher) => hasher.update(bytes),
        }
    }

    fn verify(self) -> Result<(), String> {
        let found = match self.hasher {
            Hasher::Md5(hasher) => crate::hex(&hasher.finalize()),
            Hasher::Sha(hasher) => crate::hex(hasher.finish().as_ref()),
        };
        if found != self.expected {
            return Err(format!("its checksum is {found}, not {}", self.expected));
        }
        Ok(())
    }
}
