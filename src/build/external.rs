//! A package that is already installed, by the site or by hand.

use std::path::PathBuf;
use std::rc::Rc;

use super::{BuildContext, Installed, PackageNode, Software, manifest};
use crate::diagnostic::{Result, console};
use crate::host::shell::quote;

/// Every tool searches these prefixes already. At the front of a path, they would hide the modules.
const SYSTEM_PREFIXES: [&str; 2] = ["/", "/usr"];

/// `configured` overrules the package's own `prefix`, which may use what its modules set.
pub fn find(
    context: &BuildContext,
    node: &Rc<PackageNode>,
    configured: Option<PathBuf>,
    software: &Software,
) -> Result<Installed> {
    let written = node.with_version(node.package.prefix.as_deref().unwrap_or_default())?;
    let word = software.placeholders.filling(&node.document).word(&written)?;
    let loaded = software.environment();
    let environment = loaded.as_ref().unwrap_or(context.environment);
    let unset = word.unset_variable(environment).filter(|_| configured.is_none());
    let prefix = match (&configured, unset) {
        (Some(prefix), _) => prefix.clone(),
        (None, Some(_)) => word.to_string().into(),
        (None, None) => context.recipe.resolve_path(&word, environment),
    };
    if unset.is_some() || !prefix.is_dir() {
        let name = &node.name;
        let error = match unset {
            Some(variable) => error!("the prefix of {name} needs ${variable}, which is not set")
                .hint("list the module that sets it in the package's `modules`"),
            None => {
                error!("{name} is not installed at {}: there is no such folder", prefix.display())
            }
        };
        let error = match configured {
            Some(_) => error.hint(format!(
                "correct it with `sortie config {} DIR`",
                quote(&format!("package.{name}.prefix"))
            )),
            None => error.at(node.document.locate(&["prefix"])),
        };
        match (context.is_dry_run(), loaded) {
            (false, _) => return Err(error),
            (true, Some(_)) => console::warn(&error),
            (true, None) => {}
        }
    }
    let is_system = SYSTEM_PREFIXES.iter().any(|system| prefix == std::path::Path::new(system));
    Ok(Installed {
        node: Rc::clone(node),
        folders: if is_system { Vec::new() } else { manifest::searched_in(&prefix) },
        source: prefix.clone(),
        build_folder: prefix.clone(),
        stamp: (prefix.join(manifest::OWN), String::new()),
        built: false,
        is_external: true,
        frozen: None,
        prefix,
    })
}
