//! make, with or without a `configure` script.

use super::{Commands, flag_export};
use crate::diagnostic::Result;
use crate::host::Word;
use crate::host::shell::{quote, quote_path};
use crate::recipe::{Scalar, System};

impl Commands<'_> {
    pub(super) fn make(&self) -> Result<String> {
        let mut lines = String::new();
        let mut words = vec![Word::literal("--eval=.DELETE_ON_ERROR:")];
        let mut flags = self.flags()?;
        flags.extend(self.libraries().map(|libraries| ("LDLIBS", libraries)));
        if !flags.is_empty() {
            // make reads this file last, so it adds to the makefile's flags. Variables could not do that.
            lines += "cat >.sortie.mk <<'END'\n";
            for (name, _) in &flags {
                lines += &format!("override {name} += $(value SORTIE_{name})\nexport {name}\n");
            }
            lines += "END\n";
            for (name, line) in &flags {
                lines += &format!("export SORTIE_{name}={}\n", line.quoted());
            }
            let makefile = match System::Make.build_file_in(&self.source) {
                Some(name) if self.node.package.before.is_none() => Word::literal(name),
                _ => {
                    lines += "for makefile in GNUmakefile makefile Makefile; do [[ ! -f $makefile ]] || break; done\n";
                    Word::parse("$makefile")
                }
            };
            let option = Word::literal("-f");
            words.extend([option.clone(), makefile, option, Word::literal(".sortie.mk")]);
        }
        words.extend(["PREFIX=", "prefix="].map(|name| Word::path(self.prefix).prefixed(name)));
        let options = self.options(["0", "1"], " ")?;
        words.extend(options.iter().map(|(name, value)| value.prefixed(&format!("{name}="))));
        lines += &format!("options=({})\n", Word::command_line(&words));
        lines += &self.each_target(&format!("make -j {} \"${{options[@]}}\"", self.jobs), "");
        if self.installs() {
            lines += &format!(
                "# An install rule that ignores PREFIX would write outside the store.\n\
                 if make -n \"${{options[@]}}\" install 2>/dev/null | grep -F {} >/dev/null; then\n    \
                     mkdir -p {}/{{bin,lib,include}}\n    \
                     make \"${{options[@]}}\" install\nfi\n",
                quote(&self.prefix.file_name().unwrap_or_default().to_string_lossy()),
                quote_path(self.prefix),
            );
        }
        Ok(lines)
    }

    pub(super) fn autotools(&self) -> Result<String> {
        let mut lines = self.flag_exports("-g -O2")?;
        // To configure, FFLAGS and F77 are for Fortran 77 alone, and FCFLAGS and FC for the rest.
        if let Some((_, line)) = self.flags()?.iter().find(|(name, _)| *name == "FFLAGS") {
            lines += &flag_export("FCFLAGS", "-g -O2", line);
        }
        if self.software.setup.sets("FC") {
            lines += "export F77=${F77:-$FC}\n";
        }
        lines.extend(self.libraries().map(|it| format!("export LIBS={}\n", it.quoted())));
        match (self.source.join("configure").exists(), &self.node.package.before) {
            (true, _) => {}
            (false, None) => lines += "autoreconf --install\n",
            (false, Some(_)) => lines += "[[ -e configure ]] || autoreconf --install\n",
        }
        lines += &format!("./configure {}", Word::path(self.prefix).prefixed("--prefix=").quoted());
        let options = self.options(["no", "yes"], " ")?;
        for ((name, word), value) in options.iter().zip(self.node.package.options.values()) {
            let option = configure_option(name, word, value);
            lines.extend(option.map(|option| format!(" \\\n    {}", option.quoted())));
        }
        lines += "\n";
        lines += &self.each_target(&format!("make -j {}", self.jobs), "");
        Ok(match self.installs() {
            true => lines + "if make -n install &>/dev/null; then make install; fi\n",
            false => lines,
        })
    }
}

/// `NAME=value` for a variable, `--enable-name` for a bare switch, and else `--name=value`.
fn configure_option(name: &str, word: &Word, value: &Scalar) -> Option<Word> {
    if name.starts_with(|c: char| c.is_ascii_uppercase()) {
        return Some(word.prefixed(&format!("{name}=")));
    }
    let bare = name.trim_start_matches('-');
    let verb = bare
        .split_once(['-', '_'])
        .filter(|(verb, _)| ["enable", "disable", "with", "without"].contains(verb));
    let option = match (verb, value) {
        (Some((verb, feature)), _) => format!("--{verb}-{feature}"),
        (None, Scalar::Boolean(_)) if bare == name => format!("--enable-{bare}"),
        (None, _) => format!("--{bare}"),
    };
    let can_be_negated = option.starts_with("--enable-") || option.starts_with("--with-");
    match value {
        Scalar::Boolean(true) => Some(Word::literal(option)),
        Scalar::Boolean(false) if !can_be_negated => None,
        _ => Some(word.prefixed(&format!("{option}="))),
    }
}
