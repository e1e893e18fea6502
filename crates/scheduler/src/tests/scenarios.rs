//! Runs each file in `scenarios/` and compares what happens with what the file says.

use std::fs;
use std::path::Path;

use super::cluster::Cluster;

/// The script's own lines, each command followed by what it led to.
fn play(script: &str) -> String {
    let (mut cluster, mut played) = (Cluster::new(), Vec::new());
    for line in script.lines().filter(|line| !line.starts_with(' ')) {
        played.push(line.to_owned());
        if line.starts_with("## ") {
            cluster = Cluster::new();
        } else if !line.is_empty() && !line.starts_with('#') {
            let answer = cluster.look(line).unwrap_or_else(|| {
                let refusal = cluster
                    .say(line)
                    .err()
                    .map(|refusal| format!("refused: {}", refusal.trim()));
                cluster.settle();
                refusal.into_iter().chain(cluster.transcript()).collect()
            });
            played.extend(
                answer
                    .iter()
                    .flat_map(|text| text.lines())
                    .map(|text| format!("    {text}").trim_end().to_owned())
                    .filter(|text| !text.is_empty()),
            );
        }
    }
    played.join("\n") + "\n"
}

#[test]
fn scenarios_go_as_written() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios")).unwrap();
    let scripts: Vec<_> = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "txt"))
        .collect();
    assert!(!scripts.is_empty());
    for path in scripts {
        let written = fs::read_to_string(&path).unwrap();
        let played = play(&written);
        if std::env::var_os("UPDATE_SCENARIOS").is_some() {
            fs::write(&path, &played).unwrap();
            continue;
        }
        for (number, (written, played)) in written
            .lines()
            .chain(["(end)"])
            .zip(played.lines().chain(["(end)"]))
            .enumerate()
        {
            assert_eq!(played, written, "{}:{}", path.display(), number + 1);
        }
    }
}
