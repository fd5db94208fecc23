use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{Result, console};
use crate::report::Table;
use crate::site::{Config, ConfigKey, Site};

/// Show or change your accounts and folders
#[derive(clap::Args)]
#[command(
    override_usage = "sortie config [KEY [VALUE]]\n       sortie config unset KEY",
    after_help = keys_help()
)]
pub struct Args {
    /// A key to show, or a key and its new value; `get`, `set` or `unset` may come first
    #[arg(value_name = "KEY [VALUE]")]
    words: Vec<String>,
    /// Change the value for all sites, not only the current one
    #[arg(long)]
    all_sites: bool,
}

fn keys_help() -> String {
    let mut table = Table::new(["Keys:"]);
    for (key, purpose) in ConfigKey::all() {
        table.row([&format!("  {key}"), purpose]);
    }
    table.to_string()
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let (verb, words) = match args.words.split_first() {
        Some((verb, rest)) if ["get", "set", "unset", "list"].contains(&verb.as_str()) => {
            (verb.as_str(), rest)
        }
        _ => ("", &args.words[..]),
    };
    let config = context.config()?;
    let Some((key, values)) = words.split_first() else {
        return match verb {
            "" | "list" => show_all(&config, context),
            _ => Err(error!("`config {verb}` needs a key").hint("`--help` lists them")),
        };
    };
    let (key, values) = match key.split_once('=') {
        Some((key, value)) => (ConfigKey::parse(key)?, [&[value.to_owned()], values].concat()),
        None => (ConfigKey::parse(key)?, values.to_vec()),
    };
    // A default site that no longer exists must not stand in the way of changing it.
    let site = match key.is_global() || args.all_sites {
        true => None,
        false => Some(context.site_in(&config)?),
    };
    // The local machine has no accounts, so one that is set there holds for all sites.
    let site = site.filter(|site| !key.is_account() || site.has_slurm());
    let scope = site.as_ref().map(|site| site.name.as_str());
    let place = scope.map_or("for all sites".into(), |site| format!("for {site}"));
    match (verb, &values[..]) {
        ("" | "get", []) => return show_one(&key, scope, &config, context),
        ("unset", []) => match config.unset(scope, &key)? {
            true => console::step("Unset", format!("{key} {place}")),
            false => console::note(format!("{key} was not set {place}")),
        },
        ("" | "set", [value, ..]) => {
            if key.is_global() {
                context.catalogue(&config).site_without_asking(Some(value))?;
            }
            config.set(scope, &key, &values)?;
            console::step("Set", format!("{key} {place}, in {}", config.file().display()));
            if let Some(site) = site.as_ref().filter(|_| key.is_account()) {
                note_unusual_account(site, value);
            }
        }
        ("set", _) => return Err(error!("`config set {key}` needs a value")),
        _ => return Err(error!("`config {verb}` takes no value")),
    }
    context.show(json!({ "file": config.file(), "settings": config.settings()? }), String::new)?;
    Ok(Status::Fine)
}

fn note_unusual_account(site: &Site, account: &str) {
    if !site.account.is_usual(account) {
        let example = site.account.example.as_ref().map(|name| format!(", such as {name}"));
        let example = example.unwrap_or_default();
        console::note(format!(
            "`{account}` does not look like an account on {}{example}",
            site.name
        ));
    }
}

fn show_one(
    key: &ConfigKey,
    site: Option<&str>,
    config: &Config,
    context: &Context,
) -> Result<Status> {
    let key = key.to_string();
    let mut settings = config.settings()?;
    settings.retain(|own| own.key == key && (own.site.is_none() || own.site.as_deref() == site));
    let narrowest = settings.into_iter().max_by_key(|setting| setting.site.is_some());
    let folder = |path: std::path::PathBuf| vec![path.display().to_string()];
    let values = match key.as_str() {
        "store" => folder(config.store_dir(site.unwrap_or_default())),
        "runs" => folder(config.runs_dir(site.unwrap_or_default())),
        _ => narrowest.map(|setting| setting.values).unwrap_or_default(),
    };
    if values.is_empty() {
        console::note(format!("{key} is not set; `sortie config {key} VALUE` sets it"));
    }
    let text =
        || values.iter().map(|v| format!("{}\n", crate::diagnostic::text::one_line(v))).collect();
    context.show(json!({ "key": key, "site": site, "values": values }), text)?;
    Ok(Status::Fine)
}

fn show_all(config: &Config, context: &Context) -> Result<Status> {
    let site = context.site_in(config)?.name;
    let settings = config.settings()?;
    let places = [
        ("file", config.file()),
        ("profiles", config.sites_dir()),
        ("store", config.store_dir(&site)),
        ("runs", config.runs_dir(&site)),
    ];
    let mut data = json!({ "site": site, "settings": settings });
    let mut summary = Table::new(["site", &site]);
    for (name, path) in places {
        let path = path.to_string_lossy();
        summary.row([name, &path]);
        data[name] = path.into();
    }
    let mut table = Table::new(["KEY", "SITE", "VALUE"]);
    for setting in &settings {
        table.row([
            &setting.key,
            setting.site.as_deref().unwrap_or("all"),
            &setting.values.join(", "),
        ]);
    }
    context.show(data, || match settings.is_empty() {
        true => format!("{summary}\nNothing is set. `sortie config --help` lists the keys.\n"),
        false => format!("{summary}\n{table}"),
    })?;
    Ok(Status::Fine)
}
