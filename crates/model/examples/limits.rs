//! What no server could do faster on this machine, for docs/performance.md. Run it with `--release`.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use muster_model::job::Job;

const NODES: usize = 5000;
/// As the benchmarks submit it.
const JOB: &str = r#"{"ID": "small-1", "Name": "small-1", "Type": "batch", "Priority": 50,
    "Datacenters": ["dc1", "dc2", "dc3"], "TaskGroups": [{"Name": "main", "Count": 2, "EphemeralDisk": {"SizeMB": 300},
    "Tasks": [{"Name": "work", "Driver": "exec", "Config": {"command": "/bin/sleep", "args": ["3600"]},
    "Resources": {"CPU": 250, "MemoryMB": 256}}]}]}"#;

fn median<T>(mut work: impl FnMut() -> io::Result<T>) -> io::Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..1001 {
        let began = Instant::now();
        black_box(work()?);
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2])
}

fn main() -> io::Result<()> {
    let path = std::env::temp_dir().join(format!("muster-limits-{}", std::process::id()));
    let mut log = File::create_new(&path)?;
    std::fs::remove_file(&path)?;
    let sync = median(|| log.write_all(&[1; 1024]).and_then(|()| log.sync_data()))?;
    println!("a synced append of 1 KiB: {sync:.1?}");

    let parse = median(|| Ok(serde_json::from_str::<Job>(black_box(JOB))?))?;
    println!("parsing a job's JSON: {parse:.1?}");

    // Which nodes have the CPU, the memory and the disk; without any score.
    let column: Vec<i64> = (0..).map(|node| node * 7919 % 4000).take(NODES).collect();
    let columns = [column.clone(), column.clone(), column];
    let pass = median(|| {
        let [cpu, memory, disk] = black_box(&columns);
        let nodes = cpu.iter().zip(memory).zip(disk);
        Ok(nodes
            .filter(|((cpu, memory), disk)| (**cpu >= 250) & (**memory >= 256) & (**disk >= 300))
            .count())
    })?;
    println!("one pass over {NODES} nodes: {pass:.1?}");
    Ok(())
}
