//! Answers that go on: files, logs and events.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use super::{Error, root_cause};

const MAX_DOCUMENT_BYTES: usize = 256 << 20;

pub struct Chunks(Incoming);

impl Chunks {
    pub(super) fn new(body: Incoming) -> Self {
        Self(body)
    }

    /// `None` at the end. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(frame) = self.0.frame().await {
            let frame = frame.map_err(|error| Error::Broken(root_cause(&error)))?;
            if let Ok(data) = frame.into_data() {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }

    pub fn documents(self) -> Documents {
        Documents {
            chunks: self,
            unread: Vec::new(),
        }
    }
}

/// JSON objects, one after another.
pub struct Documents {
    chunks: Chunks,
    unread: Vec<u8>,
}

impl Documents {
    /// `None` at the end. Nothing is lost if the future is dropped.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        loop {
            let mut documents = serde_json::Deserializer::from_slice(&self.unread).into_iter();
            match documents.next() {
                Some(Ok(document)) => {
                    let length = documents.byte_offset();
                    self.unread.drain(..length);
                    return Ok(Some(document));
                }
                Some(Err(error)) if !error.is_eof() => {
                    return Err(Error::Answer(error.to_string()));
                }
                _ if self.unread.len() > MAX_DOCUMENT_BYTES => {
                    let problem = format!("a document is longer than {MAX_DOCUMENT_BYTES} bytes");
                    return Err(Error::Answer(problem));
                }
                _ => {}
            }
            match self.chunks.next().await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.trim_ascii().is_empty() => return Ok(None),
                None => return Err(Error::Broken("the stream ended mid-way".into())),
            }
        }
    }
}
