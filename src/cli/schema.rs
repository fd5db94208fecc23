use super::context::print;
use super::{Context, Status};
use crate::diagnostic::Result;

/// Print the JSON Schema of sortie.toml, for editors
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, context: &Context) -> Result<Status> {
    let schema = crate::recipe::schema::generate();
    match context.json {
        true => context.show(serde_json::json!({ "schema": schema }), String::new)?,
        false => print(&format!("{schema:#}\n"))?,
    }
    Ok(Status::Fine)
}
