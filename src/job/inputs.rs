//! The lines of a job's script that give the run its own copies of its inputs.

use std::path::{Path, PathBuf};

use super::names;
use crate::diagnostic::text::one_line;
use crate::host::Sorting;
use crate::host::shell::{quote, quote_path};

/// How a job gets its inputs.
#[derive(Debug, Clone, Default)]
pub struct InputPlan {
    pub copies: Vec<InputCopy>,
    /// What the jobs before this one are to write: each path, and its name in this run.
    pub awaited: Vec<(PathBuf, PathBuf)>,
    /// The pattern of the job's checkpoint. An attempt that finds one keeps its inputs as they are.
    pub checkpoint: Option<String>,
    /// For a script without sortie, the bash that makes its folder and puts the inputs there.
    pub staging: String,
}

/// A file or a folder that the job copies as it starts.
#[derive(Debug, Clone)]
pub struct InputCopy {
    pub from: PathBuf,
    /// The path in the run's folder. It is empty where `from` is a folder of many inputs.
    pub to: PathBuf,
    /// Whether it lies in a folder that is another input.
    pub is_inside_another: bool,
    /// Whether an earlier job writes it. It may then hold links, which are followed.
    pub is_awaited: bool,
}

impl InputPlan {
    pub(super) fn lines(&self) -> String {
        let require = |(from, to): &(PathBuf, PathBuf)| {
            let (from, name) = (quote_path(from), one_line(&to.to_string_lossy()).into_owned());
            format!("[[ -e {from} ]] || {{ sortie_note missing {}; exit 1; }}\n", quote(&name))
        };
        let required: String = self.awaited.iter().map(require).collect();
        if self.copies.is_empty() {
            return required;
        }
        let mut lines = format!(
            "sortie_note stage inputs\n\
             PATH=$(command -p getconf PATH):$PATH\n\
             sortie_keep() {{ # what an earlier attempt made of an input\n    \
                 [[ -e $2 ]] || return 0\n    \
                 diff -rq -- \"$1\" \"$2\" &>/dev/null || {{ mkdir -p {0} && mv --backup=numbered -t {0} -- \"$2\"; }}\n\
             }}\n",
            names::EARLIER
        );
        for InputCopy { from, to, .. } in self.copies.iter().filter(|it| !it.is_inside_another) {
            let from = quote_path(from);
            lines += &match to.as_os_str().is_empty() {
                true => format!(
                    "shopt -s dotglob\nfor file in {from}/*; do sortie_keep \"$file\" \"${{file##*/}}\"; done\n"
                ),
                false => format!("sortie_keep {from} {}\n", quote_path(to)),
            };
        }
        // A folder comes before the inputs that lie inside it.
        let mut copies: Vec<&InputCopy> = self.copies.iter().collect();
        copies.order_by_key(|copy| copy.to.components().count());
        lines.extend(copies.into_iter().map(InputCopy::lines));
        let lines = format!("(\n{lines})\n");
        match &self.checkpoint {
            None => required + &lines,
            Some(pattern) => format!(
                "if [[ ! -e {0} ]] || ! compgen -G {1} >/dev/null; then # there is no checkpoint to go on from\n\
                 {required}{lines}: >{0}\nfi\n",
                names::COPIED,
                quote(pattern)
            ),
        }
    }
}

impl InputCopy {
    fn lines(&self) -> String {
        let to = if self.to.as_os_str().is_empty() { Path::new(".") } else { &self.to };
        let (from, to) = (quote_path(&self.from), quote_path(to));
        let folder = self.to.parent().filter(|folder| !folder.as_os_str().is_empty());
        let mkdir = folder.map(|folder| format!("mkdir -p -- {}\n", quote_path(folder)));
        let options = "-T --reflink=auto --remove-destination";
        let copy = match self.is_awaited {
            false => format!("cp -RP {options} -- {from} {to}\n"),
            // The copy is private, since the folders above the original may have kept others out.
            true => {
                format!("(umask 077 && cp -RL {options} -- {from} {to})\nchmod -R -- u+w {to}\n")
            }
        };
        mkdir.unwrap_or_default() + &copy
    }
}
