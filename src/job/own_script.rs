//! Renders the `job.sh` of a person's own script: that script, with a few lines after its directives.

use std::path::Path;

use super::names;
use crate::host::shell::{quote, quote_path};
use crate::slurm::directives::Directives;
use crate::slurm::own_script::withholding_directives;

/// On this descriptor `job.sh` passes on the environment that it was started with.
pub const ENVIRONMENT_DESCRIPTOR: i32 = 9;

/// The script for `sbatch`, which starts the copy of `script` in `dir` under the program `sortie`.
/// Its directives keep their bytes and their line numbers.
pub fn own_script(script: &[u8], dir: &Path, sortie: &Path) -> Vec<u8> {
    let text = String::from_utf8_lossy(script);
    let mut header = text[..Directives::read(&text).end].to_owned();
    for span in withholding_directives(&text) {
        header.replace_range(span.clone(), &" ".repeat(span.len()));
    }
    let mut lines = script.split_inclusive(|byte| *byte == b'\n');
    // With `-p`, bash reads no `BASH_ENV`, which is for the script itself.
    let mut rendered = b"#!/bin/bash -p\n".to_vec();
    let pairs = header.split_inclusive('\n').zip(text.split_inclusive('\n'));
    for ((edited, read), written) in pairs.zip(lines.by_ref()).skip(1) {
        rendered.extend(if edited == read { written } else { edited.as_bytes() });
    }
    rendered.extend((!rendered.ends_with(b"\n")).then_some(b'\n'));
    let first_added = rendered.iter().filter(|byte| **byte == b'\n').count() + 1;
    let added = format!(
        r#"# sortie has added the lines down to `exit`. They run your script, unchanged, under its monitor.
sortie_dir={dir}
shopt -s execfail
exec {ENVIRONMENT_DESCRIPTOR}< <(command -p cat "/proc/$BASHPID/environ" && :) # as it was before bash changed it
[[ ! -r $sortie_dir/{spool}/{copy} ]] || exec {sortie} supervise script "$sortie_dir" -- "$@"
echo "sortie: this node cannot start the monitor in $sortie_dir, so the job gets no verdict" >&2
sortie_copy=$(command -p mktemp -d)/{copy}
{{ printf '%s\n' {first_line} && command -p sed '1d;{first_added},/^exit 1$/d' "$0"; }} >"$sortie_copy" &&
    command -p chmod +x "$sortie_copy" && exec "$sortie_copy" "$@"
exit 1
"#,
        dir = quote_path(dir),
        sortie = quote_path(sortie),
        spool = names::SPOOL,
        copy = names::OWN_SCRIPT,
        first_line = quote(text.lines().next().unwrap_or_default()),
    );
    rendered.extend(added.bytes().chain(lines.flatten().copied()));
    rendered
}
