use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::{Context, Status};
use crate::diagnostic::text::{count, slug};
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Document, files, shell, shipped};
use crate::learn::{Layout, LearntCluster, Visits};
use crate::report::Table;
use crate::shape::{Request, Shape, TimeLimit};
use crate::site::{SchedulerKind, Site};

#[derive(clap::Args)]
pub struct Args {
    /// What to call the site, if not as Slurm calls the cluster
    name: Option<String>,
    /// Write the profile here, and not among your own
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the profile, and keep the old one as FILE.old
    #[arg(long)]
    force: bool,
    /// Submit nothing, and so leave out the layout of the nodes
    #[arg(long)]
    no_job: bool,
    /// Print the profile; submit nothing and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Cancel the jobs that have not run by then
    #[arg(long, value_name = "TIME", default_value = "5m")]
    wait: TimeLimit,
    /// Account to charge for the jobs
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// Any other option that the jobs need
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    /// What each job runs: write this node's layout to FILE
    #[arg(long, value_name = "FILE", hide = true)]
    this_node: Option<PathBuf>,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let environment = &context.environment;
    if let Some(file) = &args.this_node {
        files::write_json(file, &Layout::of_this_node(environment)?)?;
        return Ok(Status::Fine);
    }
    let config = context.config()?;
    let live = context.catalogue(&config).site(Some(SchedulerKind::Slurm.as_str()))?;
    let mut learnt = LearntCluster::from_slurm(&live, environment)?;
    if let Err(why) = &learnt.accounting {
        console::note(format!("accounts and QOS are unknown: {why}"));
    }
    let bare = live.toolchain(None, &Request::default(), &Document::default())?;
    if args.dry_run {
        let profile = learnt.profile(&bare, environment);
        context.show(json!({ "profile": profile }), || profile.clone())?;
        return Ok(Status::Fine);
    }
    // A profile that is to be replaced may well be broken.
    let wants_file = args.force || args.name.is_some() || args.output.is_some();
    let current = if wants_file { context.site().ok_or_log() } else { Some(context.site()?) };
    let known = current.filter(|site| site.name.parse::<SchedulerKind>().is_err());
    if let Some(site) = known.as_ref().filter(|_| !wants_file) {
        return compare(&learnt, site, context);
    }
    let stem = args.output.as_deref().and_then(Path::file_stem).and_then(|stem| stem.to_str());
    let name = args.name.as_deref().or(stem).or(known.as_ref().map(|site| site.name.as_str()));
    let name = slug(name.unwrap_or(&learnt.cluster_name)).to_lowercase();
    let file = args.output.clone().unwrap_or(config.sites_dir().join(format!("{name}.toml")));
    let file = std::path::absolute(file)?;
    check_free(&name, &file, args.force)?;
    fs_err::create_dir_all(file.parent().unwrap_or(&file))?;
    if !args.no_job {
        let account = args.account.or(config.account(&name, "", false));
        learnt.visit_nodes(Visits {
            site: live,
            config,
            environment,
            folder: &context.folder,
            shape: Shape { account, sbatch: args.sbatch, ..Shape::default() },
            timeout: args.wait,
        })?;
    }
    let profile = learnt.profile(&bare, environment);
    install(&profile, &file, context)?;
    let (partitions, nodes) =
        (count(learnt.partitions.len(), "partition"), count(learnt.nodes.len(), "node type"));
    console::step("Learnt", format!("{name}: {partitions} and {nodes}, in {}", file.display()));
    let choice = args.output.map(|_| format!(" --site {}", shell::quote_path(&file)));
    console::note(format!(
        "check the lines marked \"guessed\"; `sortie{} doctor` tries the toolchain",
        choice.unwrap_or_default()
    ));
    context.show(json!({ "site": name, "file": file, "profile": profile }), String::new)?;
    Ok(Status::Fine)
}

fn check_free(name: &str, file: &Path, replaces: bool) -> Result<()> {
    if shipped::file("sites", name).is_some() {
        return Err(error!("sortie has a site called `{name}` of its own")
            .hint(format!("give yours another name, as in `sortie site learn my-{name}`")));
    }
    if file.is_dir() || (file.exists() && !replaces) {
        return Err(error!("{} exists already", file.display()).hint(
            "`--force` replaces a profile; `sortie site learn` alone shows what has changed",
        ));
    }
    Ok(())
}

/// Writes the profile. One that cannot be read would stop every command, so a copy is read first.
fn install(profile: &str, file: &Path, context: &Context) -> Result<()> {
    let trial = files::temporary_beside(file);
    files::write_atomic(&trial, profile)?;
    let read = context.catalogue(&context.config()?).site_without_asking(trial.to_str());
    files::remove(&trial)?;
    read.map_err(|error| error.within("the cluster's answers make no valid profile"))?;
    if file.exists() {
        let numbered = (2..).map(|number| file.with_added_extension(format!("old{number}")));
        let mut names = [file.with_added_extension("old")].into_iter().chain(numbered);
        let backup = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
        fs_err::copy(file, backup)?;
    }
    files::write_atomic(file, profile)
}

fn compare(learnt: &LearntCluster, site: &Site, context: &Context) -> Result<Status> {
    let differences = learnt.differences(site);
    context.show(json!({ "site": site.name, "differences": differences }), || {
        if differences.is_empty() {
            return format!(
                "Slurm reports nothing that differs from the profile of {}.\n",
                site.name
            );
        }
        let mut table = Table::new(["KEY", "PROFILE", "CLUSTER"]);
        for found in &differences {
            table.row([&found.key, &found.profile, &found.cluster]);
        }
        table.to_string()
    })?;
    if !differences.is_empty() {
        let own = context.config()?.sites_dir().join(format!("{}.toml", site.name));
        let afresh = match shipped::file("sites", &site.name).is_some() {
            true => "`sortie site learn NAME` writes a new profile",
            false => "`--force` learns it afresh",
        };
        console::note(format!(
            "nothing was changed; correct keys in {}, or {afresh}",
            own.display()
        ));
    }
    Ok(Status::failed_if(context.strict && !differences.is_empty()))
}
