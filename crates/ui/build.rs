//! Lists the files under `assets/`, so that each is built into the binary.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn files_under(directory: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // Editors keep their drafts under such names.
        if entry.file_name().to_string_lossy().starts_with(['.', '#']) {
            continue;
        }
        match entry.file_type()?.is_dir() {
            true => files_under(&entry.path(), found)?,
            false => found.push(entry.path()),
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=assets");
    let mut files = Vec::new();
    files_under("assets".as_ref(), &mut files)?;
    files.sort();
    let mut table = String::from("&[\n");
    for file in files {
        let mut hasher = DefaultHasher::new();
        fs::read(&file)?.hash(&mut hasher);
        let tag = format!("\"{:016x}\"", hasher.finish());
        let text = format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {file:?}))");
        table += &format!("Asset {{ path: {file:?}, tag: {tag:?}, text: {text} }},\n");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    Ok(fs::write(out.join("assets.rs"), table + "]")?)
}
