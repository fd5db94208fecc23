//! The command line: a file per command, which parses, calls and prints.

mod context;
mod help;
mod output_file;
mod project;
mod sbatch_habits;
mod selection;

use std::process::ExitCode;

use clap::Parser;

use context::{Context, Globals, Status};

use crate::diagnostic::Result;

/// Takes a scientific code from a checkout to a verified run on a Slurm GPU cluster
#[derive(Parser)]
#[command(name = "sortie", version, max_term_width = 100, after_help = help::EPILOGUE)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
    #[command(flatten)]
    globals: Globals,
}

// Every rank of a job starts with `bind`, so that is parsed without setting up all the other commands.
#[derive(Parser)]
#[command(bin_name = "sortie bind", max_term_width = 100)]
struct BindLine {
    #[command(flatten)]
    args: bind::Args,
    #[command(flatten)]
    globals: Globals,
}

/// Each command's module has `Args`, whose doc comment is the help, and `run`.
macro_rules! commands {
    ($($variant:ident => $module:ident,)+) => {
        #[derive(clap::Subcommand)]
        enum CliCommand {
            $($variant(Box<$module::Args>),)+
        }

        impl CliCommand {
            fn run(self, context: &Context) -> Result<Status> {
                match self {
                    $(Self::$variant(args) => $module::run(*args, context),)+
                }
            }
        }
    };
}

// Work
mod alloc;
mod build;
mod cancel;
mod env;
mod fetch;
mod init;
mod logs;
mod resume;
mod run;
mod script;
mod status;
mod supervise;

// Understand
mod bind;
mod check;
mod explain;
mod inspect;
mod place;
mod where_;

// Cluster
mod bench;
mod doctor;
mod gpus;
mod site;

// Evidence
mod compare;
mod report;

// Upkeep
mod clean;
mod completions;
mod config;
mod man;
mod schema;

commands! {
    // Work
    Init => init,
    Run => run,
    Build => build,
    Fetch => fetch,
    Status => status,
    Logs => logs,
    Cancel => cancel,
    Resume => resume,
    Script => script,
    Alloc => alloc,
    Env => env,
    Supervise => supervise,

    // Understand
    Check => check,
    Explain => explain,
    Inspect => inspect,
    Place => place,
    Bind => bind,
    Where => where_,

    // Cluster
    Site => site,
    Doctor => doctor,
    Gpus => gpus,
    Bench => bench,

    // Evidence
    Compare => compare,
    Report => report,

    // Upkeep
    Config => config,
    Clean => clean,
    Schema => schema,
    Completions => completions,
    Man => man,
}

pub fn main() -> ExitCode {
    let Cli { command, globals } = match std::env::args_os().nth(1) {
        Some(first) if first == "bind" => {
            let BindLine { args, globals } = BindLine::parse_from(std::env::args_os().skip(1));
            Cli { command: CliCommand::Bind(Box::new(args)), globals }
        }
        _ => match Cli::try_parse() {
            Ok(line) => line,
            Err(refusal) => {
                let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
                let Some(error) = sbatch_habits::translate(&refusal, &Vec::from_iter(words)) else {
                    refusal.exit()
                };
                context::show_error(&error, false);
                return ExitCode::from(2);
            }
        },
    };
    let json = globals.json;
    match Context::new(globals).and_then(|context| command.run(&context)) {
        Ok(Status::Fine) => ExitCode::SUCCESS,
        Ok(Status::Failed) => ExitCode::from(1),
        Ok(Status::Unable) => ExitCode::from(2),
        Err(error) => {
            context::show_error(&error, json);
            ExitCode::from(2)
        }
    }
}

#[cfg(test)]
mod tests {
    mod generated;
}
