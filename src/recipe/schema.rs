//! The JSON Schema of the recipe, for editors.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::Package;
use super::job::JobKeys;
use crate::shape::Shape;
use crate::site::ToolchainKeys;

pub fn generate() -> Value {
    let mut generator = SchemaSettings::draft07().into_generator();
    let package = generator.subschema_for::<Package>();
    let toolchain = generator.subschema_for::<ToolchainKeys>();
    let mut keys = serde_json::Map::new();
    for part in [generator.root_schema_for::<Shape>(), generator.root_schema_for::<JobKeys>()] {
        keys.extend(part.get("properties").and_then(Value::as_object).cloned().unwrap_or_default());
    }
    let mut case = keys.clone();
    case.insert("name".into(), json!({ "type": ["string", "integer"] }));
    keys.insert(
        "vary".into(),
        json!({
            "description": "For a shape key, `bind`, `env.NAME` or `vars.NAME`: the values to run, as a list or a range such as \"1..5\"",
            "type": "object",
        }),
    );
    keys.insert(
        "cases".into(),
        json!({
            "description": "Named points, each setting several keys together",
            "type": "array",
            "items": { "anyOf": [closed(case), { "const": "..." }] },
        }),
    );
    let job = json!({ "$ref": "#/definitions/Job" });
    let mut definitions = generator.take_definitions(true);
    definitions.insert("Job".into(), closed(keys));
    let each = |schema: Value| json!({ "type": "object", "additionalProperties": schema });
    let tables = json!({
        "build": package,
        "package": each(json!(package)),
        "toolchain": each(json!(toolchain)),
        "defaults": job,
        "job": each(job.clone()),
    });
    let mut schema = closed(&tables);
    schema["properties"]["format"] = json!({ "const": 1 });
    schema["properties"]["name"] = json!({ "type": "string", "description": "The project's name" });
    schema["properties"]["on"] = each(closed(&tables));
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!(super::FILE_NAME);
    schema["definitions"] = Value::Object(definitions);
    // A table under `[on.*]` or `[defaults]` may hold only the keys that it changes.
    schema["definitions"]["Metric"]["required"] = json!([]);
    schema
}

fn closed(properties: impl serde::Serialize) -> Value {
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}
