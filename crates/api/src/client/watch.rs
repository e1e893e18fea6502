//! Following one endpoint by blocking queries.

use std::time::Duration;

use muster_model::Index;
use serde::de::DeserializeOwned;

use super::{Call, Error};

/// Keeps a busy cluster from being asked without a break.
const PAUSE: Duration = Duration::from_millis(10);
/// An agent that has answered once gets this many tries, a second apart, to come back.
const MAX_RETRIES: u32 = 30;

pub struct Watch<T> {
    call: Call<T>,
    seen: Option<Index>,
}

impl<T> Call<T> {
    pub fn watch(self) -> Watch<T> {
        Watch {
            call: self,
            seen: None,
        }
    }
}

impl<T: DeserializeOwned> Watch<T> {
    /// The value at once the first time; after that, when it has changed or a minute has passed.
    /// No change is missed if the future is dropped.
    pub async fn next(&mut self) -> Result<T, Error> {
        let mut retries = 0;
        loop {
            if self.seen.is_some() {
                tokio::time::sleep(PAUSE).await;
            }
            let call = self.call.clone().after(self.seen.unwrap_or(0));
            match call.reply().await {
                Ok(reply) => {
                    self.seen = Some(reply.index.max(1));
                    return Ok(reply.value);
                }
                Err(error)
                    if error.is_transient() && self.seen.is_some() && retries < MAX_RETRIES =>
                {
                    retries += 1;
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
