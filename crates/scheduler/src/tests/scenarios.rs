//! Runs each file in `scenarios/` and compares what happens with what the file says.

use std::fs;
use std::path::Path;

use super::cluster::Cluster;
use super::pods::Host;
use super::pods::script::is_about_pods;

/// A cluster has a pool of pods from the first command about those.
enum Scene {
    Jobs(Box<Cluster>),
    JobsAndPods(Box<Host>),
}

impl Scene {
    fn cluster(&mut self) -> &mut Cluster {
        match self {
            Self::Jobs(cluster) => cluster,
            Self::JobsAndPods(host) => &mut host.cluster,
        }
    }

    fn host(&mut self) -> Option<&mut Host> {
        match self {
            Self::Jobs(_) => None,
            Self::JobsAndPods(host) => Some(host),
        }
    }

    fn answer(&mut self, line: &str) -> Vec<String> {
        if let (Self::Jobs(cluster), true) = (&mut *self, is_about_pods(line)) {
            let cluster = std::mem::replace(&mut **cluster, Cluster::new());
            *self = Self::JobsAndPods(Box::new(Host::around(cluster)));
        }
        let of_pods = self.host().and_then(|host| host.look(line));
        if let Some(answer) = of_pods.or_else(|| self.cluster().look(line)) {
            return answer;
        }
        let mut answer = Vec::new();
        if !self.host().is_some_and(|host| host.say(line))
            && let Err(refusal) = self.cluster().say(line)
        {
            answer.push(format!("refused: {}", refusal.trim()));
        }
        self.cluster().settle();
        let of_pods = self.host().map(Host::transcript);
        answer.extend(self.cluster().transcript());
        answer.extend(of_pods.into_iter().flatten());
        answer
    }
}

/// The script's own lines, each command followed by what it led to.
fn play(script: &str) -> String {
    let (mut scene, mut played) = (Scene::Jobs(Box::new(Cluster::new())), Vec::new());
    for line in script.lines().filter(|line| !line.starts_with(' ')) {
        played.push(line.to_owned());
        if line.starts_with("## ") {
            scene = Scene::Jobs(Box::new(Cluster::new()));
        } else if !line.is_empty() && !line.starts_with('#') {
            let answer = scene.answer(line);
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
