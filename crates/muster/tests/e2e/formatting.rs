//! `muster fmt`, and the example files that the `init` commands write.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::cluster::Cluster;
use crate::machine::{has, succeeds};
use crate::shell::{Run, muster};

const UNTIDY: &str = r#"variable   "x"{
type=list( string )
	default=[ 1,-2, 3 - 1,a?b:c , ! x, - 4, (1+2)*3,f( a , b ... ),a . b [ 0 ] . * . c, a[*].b, a.0.b, ]   # one
  long_name = {a=1,"b":2}  // two
  o = {
  cc : 3
  d = [{
  x=1
  }, {
  y = 2 }]
  }
  z = {for k,v in [1]:k=>v... if (v>1)}
  s = "a ${ b } %{ if x } y %{~ endif ~} ${f("x${ y }")}${z} ${ {a=1} } $${ a } \" ${ -1 }"
  h = <<-EOT
   a ${ b+1 } c \
   ${ a }${ b }
   EOT
  /* c */ q = 1 /* d */ # e
  r = f(
  1,
  2)
  t = a==b&&c!=d||e<=1%2/3

  /* several
     lines */
  empty {   }
  m = (
  a
  ? -b[-1] -1
  : "x" [0]
  )
  é = "日本" # c
  bb = "x" # d
}
"#;

#[test]
fn the_layout_is_nomads() {
    if !has("nomad", succeeds("nomad", &["version"])) {
        return;
    }
    for text in [UNTIDY.to_owned(), UNTIDY.replace('\n', "\r\n")] {
        let mut nomad = Command::new("nomad");
        nomad.args(["fmt", "-"]);
        let (theirs, ours) = (Run::of(nomad, &text), Run::of(muster("fmt -"), &text));
        assert_ne!(theirs.exits(0).stdout, text);
        assert_eq!(ours.exits(0).stdout, theirs.stdout);
    }
}

#[test]
fn files_keep_their_mode_and_links_and_a_broken_one_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let read = |name| fs::read_to_string(path(name)).unwrap();
    let run = |line| {
        let mut command = muster(line);
        command.current_dir(directory.path());
        Run::of(command, "")
    };
    fs::create_dir(path("below")).unwrap();
    for (name, text) in [
        ("target", "a=1\r\n"),
        ("below/b.nomad", "b    =    2\n"),
        ("notes.txt", "c=3"),
    ] {
        fs::write(path(name), text).unwrap();
    }
    fs::set_permissions(path("target"), Permissions::from_mode(0o640)).unwrap();
    fs::hard_link(path("target"), path("twin")).unwrap();
    symlink("target", path("link.hcl")).unwrap();
    symlink("..", path("below/circle")).unwrap();

    assert_eq!(run("fmt -check").exits(1).stdout, "link.hcl\n");
    assert_eq!(read("target"), "a=1\r\n");
    fs::write(path("broken.hcl"), "a={").unwrap();
    run("fmt -recursive").exits(1).complains("broken.hcl");
    let texts = ["twin", "below/b.nomad", "notes.txt", "broken.hcl"].map(read);
    assert_eq!(texts, ["a = 1\r\n", "b = 2\n", "c=3", "a={"]);
    assert!(path("link.hcl").is_symlink());
    assert_eq!(
        path("target").metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );
    assert_eq!(run("fmt -check link.hcl below").exits(0).stdout, "");
}

#[test]
fn example_files_are_formatted_accepted_and_never_replaced() {
    let cluster = Cluster::start();
    for (name, init, apply) in [
        ("var.hcl", "var init", "var put @"),
        ("pool.hcl", "node pool init", "node pool apply "),
        ("host.hcl", "volume init -type host", "volume create "),
    ] {
        let file = cluster.scratch(name).display().to_string();
        cluster.run(&format!("{init} {file}"), "").exits(0);
        cluster
            .run(&format!("{init} {file}"), "")
            .exits(1)
            .complains("exists");
        cluster.run(&format!("fmt -check {file}"), "").exits(0);
        cluster.run(&format!("{apply}{file}"), "").exits(0);
    }
    let file = cluster.scratch("csi.hcl").display().to_string();
    cluster.run(&format!("volume init {file}"), "").exits(0);
    cluster
        .run(&format!("volume create {file}"), "")
        .exits(1)
        .complains("ebs");
}
