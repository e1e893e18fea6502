//! The container that owns a group's network namespace, because containers can join no other kind.
//!
//! Its image is made here, so no registry is needed: one program, which sleeps for ever.

use std::io;
use std::path::PathBuf;

use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, HostConfig};
use bollard::query_parameters::CreateImageOptions;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use muster_model::id::AllocId;
use tokio::sync::Mutex;

use super::{Engine, EngineError};
use crate::Cause;
use crate::sandbox::NamespaceOwner;

const IMAGE: &str = "muster-network-holder:1";
const PROGRAM: &str = "pause";

/// The ELF number of this architecture, and its instructions.
fn machine_code() -> Option<(u16, Vec<u8>)> {
    match std::env::consts::ARCH {
        // mov eax, SYS_pause; syscall; jump back
        "x86_64" => Some((62, vec![0xb8, 34, 0, 0, 0, 0x0f, 0x05, 0xeb, 0xf7])),
        // Zero x0 to x3; mov x8, SYS_ppoll; svc 0; jump back
        "aarch64" => {
            let words: [u32; 7] = [
                0xd280_0000,
                0xd280_0001,
                0xd280_0002,
                0xd280_0003,
                0xd280_0928,
                0xd400_0001,
                0x17ff_fffa,
            ];
            Some((183, words.map(u32::to_le_bytes).concat()))
        }
        _ => None,
    }
}

/// A 64-bit little-endian executable: its header, one segment that maps the whole file, and the code.
fn program(machine: u16, code: &[u8]) -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let start = u64::from(HEADER + SEGMENT);
    let length = start + code.len() as u64;
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    // An executable, for this machine, in version 1 of the format.
    file.extend([2, machine, 1, 0].map(u16::to_le_bytes).concat());
    // Where it starts, where its segments are listed, and no sections.
    file.extend(
        [BASE + start, HEADER.into(), 0]
            .map(u64::to_le_bytes)
            .concat(),
    );
    file.extend(
        [0, 0, HEADER, SEGMENT, 1, 0, 0, 0]
            .map(u16::to_le_bytes)
            .concat(),
    );
    // To be loaded, readable and executable.
    file.extend([1, 5].map(u32::to_le_bytes).concat());
    file.extend(
        [0, BASE, BASE, length, length, 0x1_0000]
            .map(u64::to_le_bytes)
            .concat(),
    );
    file.extend(code);
    file
}

fn archive() -> io::Result<Vec<u8>> {
    let unsupported = || io::Error::other("containers share a network only on x86-64 and ARM64");
    let (machine, code) = machine_code().ok_or_else(unsupported)?;
    let program = program(machine, &code);
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o555);
    header.set_size(program.len() as u64);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, PROGRAM, program.as_slice())?;
    archive.into_inner()
}

impl NamespaceOwner for Engine {
    fn create_namespace(
        &self,
        allocation: AllocId,
        hostname: Option<String>,
    ) -> BoxFuture<'_, Result<(String, PathBuf), Cause>> {
        async move { Ok(self.hold_network(allocation, hostname).await?) }.boxed()
    }

    fn remove_namespace<'a>(&'a self, holder: &'a str) -> BoxFuture<'a, ()> {
        self.remove(holder).boxed()
    }
}

impl Engine {
    /// Returns the container's id, and the path of its namespace, which is not connected to anything.
    async fn hold_network(
        &self,
        allocation: AllocId,
        hostname: Option<String>,
    ) -> Result<(String, PathBuf), EngineError> {
        let definition = ContainerCreateBody {
            image: Some(IMAGE.into()),
            cmd: Some(vec![format!("/{PROGRAM}")]),
            user: Some("65534:65534".into()),
            stop_signal: Some("SIGKILL".into()),
            labels: Some(self.labels(allocation)),
            hostname,
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                cap_drop: Some(vec!["ALL".into()]),
                ..Default::default()
            }),
            ..Default::default()
        };
        let start = async {
            self.import_image().await?;
            let id = self
                .create(format!("muster_network_{allocation}"), definition)
                .await?;
            let client = self.client()?;
            client.start_container(&id, None).await?;
            let network = client.inspect_container(&id, None).await?.network_settings;
            Ok((
                id,
                network
                    .and_then(|settings| settings.sandbox_key)
                    .unwrap_or_default()
                    .into(),
            ))
        };
        start.await.map_err(EngineError)
    }

    async fn import_image(&self) -> Result<(), Error> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let (_turn, client) = (ONE_AT_A_TIME.lock().await, self.client()?);
        if client.inspect_image(IMAGE).await.is_ok() {
            return Ok(());
        }
        let options = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(IMAGE.into()),
            ..Default::default()
        };
        let files = bollard::body_full(archive()?.into());
        let progress = client.create_image(Some(options), Some(files), None);
        progress.try_for_each(async |_| Ok(())).await
    }
}
