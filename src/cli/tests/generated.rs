//! Tests that the manual's reference matches the command line and the types. `dev/manual` rewrites it.

#[path = "../../../tests/cli/manual/current.rs"]
mod current;

use std::collections::BTreeSet;

use clap::{Arg, Command, CommandFactory};
use regex::Regex;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::cli::Cli;
use crate::site::{DetectionRules, NodeType, Partition, SiteProfile};

#[test]
fn the_commands() {
    let sortie = Cli::command();
    let under = |command: &Command, heading| {
        options(command.get_arguments().filter(|arg| arg.get_help_heading() == Some(heading)))
    };
    let commands = sortie.get_subcommands().map(|command| section("sortie", command));
    let index = sortie.get_subcommands().filter(|command| !command.is_hide_set()).map(|command| {
        let name = command.get_name();
        vec![format!("[`{name}`](#sortie-{name})"), command.get_about().unwrap().to_string()]
    });
    let help = sortie.get_after_help().unwrap().to_string();
    let paragraph = |title| epilogue(help.split("\n\n").find(|it| it.starts_with(title)).unwrap());
    current::parts(
        "reference/commands.md",
        &[
            ("the index", current::table(&["Command", "Does"], index)),
            ("the options of all commands", under(&sortie, "Everywhere")),
            ("the shape", under(sortie.find_subcommand("run").unwrap(), "Job shape")),
            ("the exit status", paragraph("Exit status:")),
            ("the variables", paragraph("Environment:")),
            ("the commands", commands.collect()),
        ],
    );
}

#[test]
fn the_help_names_the_variables_that_are_read() {
    let names = |pattern, text: &str| -> BTreeSet<String> {
        Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].into()).collect()
    };
    let files = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).into_iter();
    let source: String =
        files.filter_map(|it| std::fs::read_to_string(it.ok()?.path()).ok()).collect();
    let help = Cli::command().get_after_help().unwrap().to_string();
    assert_eq!(names(r"(SORTIE_\w+)", &help), names(r#"\("(SORTIE_\w+)"\)"#, &source));
}

fn section(parent: &str, command: &Command) -> String {
    if command.is_hide_set() {
        return String::new();
    }
    let name = format!("{parent} {}", command.get_name());
    let usage = command.clone().bin_name(&name).render_usage().to_string();
    let usage = Vec::from_iter(usage.trim_start_matches("Usage:").lines().map(str::trim));
    let mut text = format!("## {name}\n\n{}.\n\n", command.get_about().unwrap());
    text += &format!("Usage: <code>{}</code>\n\n", usage.join(", or ").replace('<', "&lt;"));
    let own = |arg: &&Arg| arg.get_help_heading().is_none() && !arg.is_hide_set();
    if command.get_arguments().any(|arg| own(&arg)) {
        text += &(options(command.get_arguments().filter(own)) + "\n");
    }
    if command.get_arguments().any(|arg| arg.get_help_heading() == Some("Job shape")) {
        text += "It also takes the [job shape](#job-shape).\n\n";
    }
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    text.extend(help.split_terminator("\n\n").map(|paragraph| epilogue(paragraph) + "\n"));
    text.extend(command.get_subcommands().map(|inner| section(&name, inner)));
    text
}

fn options<'a>(arguments: impl Iterator<Item = &'a Arg>) -> String {
    let rows = arguments.map(|arg| {
        let flags = [
            arg.get_short().map(|it| format!("-{it}")),
            arg.get_long().map(|it| format!("--{it}")),
        ];
        let flags = Vec::from_iter(flags.into_iter().flatten()).join(", ");
        let value = arg.get_value_names().map(|names| names[0].to_string()).unwrap_or_default();
        let name = match arg.get_action().takes_values() {
            false => flags,
            true if arg.is_require_equals_set() => format!("{flags}[={value}]"),
            true if arg.is_last_set() => format!("-- {value}"),
            true => format!("{flags} {value}"),
        };
        let mut help = arg.get_help().unwrap_or_else(|| panic!("{name} has no help")).to_string();
        let values =
            Vec::from_iter(arg.get_possible_values().iter().map(|it| it.get_name().to_owned()));
        if arg.get_action().takes_values() && !values.is_empty() {
            help += &format!(" [{}]", values.join(", "));
        }
        help.extend(
            arg.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())),
        );
        vec![format!("`{}`", name.trim()), help]
    });
    current::table(&["Argument", "Meaning"], rows)
}

/// A paragraph of the help's end: examples, a table under a title, or a sentence.
fn epilogue(paragraph: &str) -> String {
    let Some((title, body)) = paragraph.split_once(":\n") else {
        return format!("{}\n", paragraph.trim());
    };
    let lines = body.lines().map(str::trim);
    if title.starts_with("Example") {
        return format!("```sh\n{}\n```\n", Vec::from_iter(lines).join("\n"));
    }
    let rows = lines.map(|line| line.split_once("  ").unwrap());
    current::table(
        &[title, "Meaning"],
        rows.map(|(key, it)| vec![format!("`{key}`"), it.trim().into()]),
    )
}

#[test]
fn the_keys_of_a_recipe() {
    let schema = crate::recipe::schema::generate();
    let table = |name| keys(&schema["definitions"][name], &schema["definitions"]);
    current::parts(
        "reference/recipe.md",
        &[
            ("a package", table("Package")),
            ("a job", table("Job")),
            ("a toolchain", table("Toolchain")),
        ],
    );
}

#[test]
fn the_keys_of_a_profile() {
    fn table<T: schemars::JsonSchema>() -> String {
        let schema = json!(SchemaSettings::draft07().into_generator().into_root_schema_for::<T>());
        keys(&schema, &schema["definitions"])
    }
    current::parts(
        "reference/profile.md",
        &[
            ("the site", table::<SiteProfile>()),
            ("the signs", table::<DetectionRules>()),
            ("a node type", table::<NodeType>()),
            ("a partition", table::<Partition>()),
        ],
    );
}

fn keys(schema: &Value, definitions: &Value) -> String {
    let rows = rows_of("", schema, definitions);
    let bare = Vec::from_iter(rows.iter().filter(|row| row[2].is_empty()).map(|row| &row[0]));
    assert!(bare.is_empty(), "these keys need a doc comment: {bare:?}");
    current::table(&["Key", "Value", "Meaning"], rows)
}

/// A row for each key of a table, and for those of the tables inside it.
fn rows_of(prefix: &str, table: &Value, definitions: &Value) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (key, schema) in table["properties"].as_object().into_iter().flatten() {
        let mut inner = Vec::new();
        let kind = kind_of(&format!("{prefix}{key}"), schema, definitions, &mut inner);
        let meaning = schema["description"].as_str().unwrap_or_default().trim_end_matches('.');
        if inner.is_empty() || !meaning.is_empty() {
            rows.push(vec![format!("`{prefix}{key}`"), kind, meaning.into()]);
        }
        // Their keys are those of a job, and the backends.
        if key != "cases" && key != "default_toolchain" {
            rows.extend(inner);
        }
    }
    rows
}

/// What `key` takes, in words. The keys inside it go to `inner`.
fn kind_of(key: &str, schema: &Value, definitions: &Value, inner: &mut Vec<Vec<String>>) -> String {
    if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
        return match name {
            "Words" => "words".into(),
            "Bash" | "Memory" => name.to_lowercase(),
            "CommandLine" => "command".into(),
            "ProfilerArgs" => "command or table".into(),
            "Scalar" => "value".into(),
            "TimeLimit" => "time".into(),
            "CpuSet" => "CPUs".into(),
            _ => kind_of(key, &definitions[name], definitions, inner),
        };
    }
    let list = |name: &str| schema[name].as_array().cloned().unwrap_or_default();
    let words =
        Vec::from_iter(list("enum").iter().map(|word| format!("`{}`", word.as_str().unwrap())));
    if !words.is_empty() {
        return words.join(", ");
    }
    let types = list("type").into_iter().map(|name| json!({ "type": name }));
    let choices = Vec::from_iter(list("anyOf").into_iter().chain(list("allOf")).chain(types));
    if !choices.is_empty() {
        let kinds = choices.iter().map(|choice| kind_of(key, choice, definitions, inner));
        return Vec::from_iter(kinds.filter(|kind| !kind.is_empty())).join(" or ");
    }
    match schema["type"].as_str() {
        Some("object") => {
            inner.extend(rows_of(&format!("{key}."), schema, definitions));
            kind_of(&format!("{key}.NAME"), &schema["additionalProperties"], definitions, inner);
            "table"
        }
        Some("array") => {
            kind_of(&format!("{key}[]"), &schema["items"], definitions, inner);
            "list"
        }
        Some("string") => "text",
        Some("boolean") => "boolean",
        Some("integer" | "number") => "number",
        _ => "",
    }
    .into()
}
