//! Reading and changing one key of the user's configuration, and keeping the rest as written.

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use super::Config;
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Lock, files};

/// Each key, with what it is for. `NAME` stands for any name.
const KEYS: [(&str, &str); 9] = [
    ("site", "the site to use in place of the detected one"),
    ("account", "the account that jobs charge"),
    ("gpu_account", "the account for GPU nodes"),
    ("cpu_account", "the account for other nodes"),
    ("partition.NAME.account", "the account for one partition"),
    ("store", "the folder for what is built"),
    ("runs", "the folder for runs"),
    ("shared_stores", "colleagues' stores to read from"),
    ("package.NAME.prefix", "where a package is already installed"),
];

/// A valid key of `config.toml`, split at its dots.
#[derive(Debug, Clone, PartialEq)]
pub struct ConfigKey(Vec<String>);

impl ConfigKey {
    pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
        KEYS.into_iter()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let plain = |part: &str| part.to_lowercase().replace('-', "_");
        let parts =
            match text.split_once('.').and_then(|(a, rest)| Some((a, rest.rsplit_once('.')?))) {
                Some((first, (name, last))) if !name.is_empty() => {
                    vec![plain(first), name.into(), plain(last)]
                }
                _ => vec![plain(text)],
            };
        let name = parts.get(1).map_or("NAME", String::as_str);
        let known = || KEYS.iter().map(|(key, _)| key.replace("NAME", name));
        match known().any(|key| key == parts.join(".")) {
            true => Ok(Self(parts)),
            false => Err(Error::unknown("key", text, known())),
        }
    }

    /// Whether the key can only be set for all sites alike.
    pub fn is_global(&self) -> bool {
        self.0 == ["site"]
    }

    pub fn is_account(&self) -> bool {
        self.leaf().ends_with("account")
    }

    fn leaf(&self) -> &str {
        self.0.last().map_or("", String::as_str)
    }

    /// The names of the tables that lead to the key.
    fn tables<'a>(&'a self, site: Option<&'a str>) -> impl Iterator<Item = &'a str> {
        let scope = site.filter(|_| !self.is_global()).into_iter().flat_map(|site| ["sites", site]);
        scope.chain(self.0[..self.0.len() - 1].iter().map(String::as_str))
    }

    /// Turns what a person typed into the value to store. A path is made absolute, since the file is
    /// read from any folder.
    fn value(&self, typed: &[String]) -> Result<Value> {
        let one = |text: &String| -> Result<String> {
            if text.trim().is_empty() || text.contains(char::is_control) {
                return Err(error!("`{self}` needs a value of one line")
                    .hint(format!("`sortie config unset {self}` removes it")));
            }
            let is_name =
                self.is_account() || (self.is_global() && !super::catalogue::is_file(text));
            if is_name || text.starts_with(['/', '~', '$']) {
                return Ok(text.trim().to_owned());
            }
            Ok(std::path::absolute(text)?.to_string_lossy().into_owned())
        };
        match typed {
            _ if self.leaf() == "shared_stores" => typed.iter().map(one).collect(),
            [text] => Ok(one(text)?.into()),
            _ => Err(error!("`{self}` takes one value").hint("quote a value with spaces")),
        }
    }
}

impl std::fmt::Display for ConfigKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

/// One value as it is written in the file.
#[derive(Debug, serde::Serialize)]
pub struct ConfigEntry {
    pub key: String,
    /// The site that the value holds for, or `None` for all sites.
    pub site: Option<String>,
    pub values: Vec<String>,
}

impl Config {
    pub fn settings(&self) -> Result<Vec<ConfigEntry>> {
        fn collect(table: &dyn TableLike, path: &[&str], found: &mut Vec<ConfigEntry>) {
            for (name, item) in table.iter() {
                let path = [path, &[name]].concat();
                let text = |value: &Value| value.as_str().map(str::to_owned);
                let values = match (item.as_table_like(), item.as_value()) {
                    (Some(inner), _) => {
                        collect(inner, &path, found);
                        continue;
                    }
                    (_, Some(Value::Array(items))) => items.iter().filter_map(text).collect(),
                    (_, value) => Vec::from_iter(value.and_then(text)),
                };
                let (site, key) = match &path[..] {
                    ["format"] => continue,
                    ["sites", site, key @ ..] => (Some((*site).to_owned()), key),
                    key => (None, key),
                };
                found.push(ConfigEntry { key: key.join("."), site, values });
            }
        }
        let mut found = Vec::new();
        collect(self.editable()?.as_table(), &[], &mut found);
        Ok(found)
    }

    /// Sets `key` for one site, or for all with `None`.
    pub fn set(&self, site: Option<&str>, key: &ConfigKey, typed: &[String]) -> Result<()> {
        let mut value = key.value(typed)?;
        self.edit(key.tables(site), |table| match table.get_mut(key.leaf()) {
            Some(old) => {
                *value.decor_mut() = old.as_value().map(Value::decor).cloned().unwrap_or_default();
                *old = Item::Value(value);
            }
            None => drop(table.insert(key.leaf(), Item::Value(value))),
        })
    }

    /// Removes `key`, and returns whether it was set.
    pub fn unset(&self, site: Option<&str>, key: &ConfigKey) -> Result<bool> {
        self.edit(key.tables(site), |table| table.remove(key.leaf()).is_some())
    }

    fn editable(&self) -> Result<DocumentMut> {
        let file = self.file();
        let text = if file.exists() {
            files::read_text(&file, Document::SIZE_LIMIT)?
        } else {
            String::new()
        };
        Document::parse(&file.to_string_lossy(), &text)?;
        text.parse().map_err(|error| error!("cannot edit {}: {error}", file.display()))
    }

    fn edit<'a, T>(
        &self,
        tables: impl Iterator<Item = &'a str>,
        change: impl FnOnce(&mut dyn TableLike) -> T,
    ) -> Result<T> {
        // The file may be a link, whose target is then the one to replace.
        let file = self.file().canonicalize().unwrap_or(self.file());
        fs_err::create_dir_all(file.parent().unwrap_or(&file))?;
        let _lock = Lock::acquire(&self.file().with_extension("lock"), "the configuration")?;
        let mut document = self.editable()?;
        let mut table: &mut dyn TableLike = document.as_table_mut();
        for name in tables {
            if table.get(name).is_none() {
                let mut new = Table::new();
                new.set_implicit(true);
                table.insert(name, Item::Table(new));
            }
            table = table
                .get_mut(name)
                .and_then(Item::as_table_like_mut)
                .ok_or_else(|| error!("`{name}` in {} must be a table", file.display()))?;
        }
        let outcome = change(table);
        drop_empty_tables(document.as_table_mut());
        let text = document.to_string();
        self.clone().with(Document::parse(&file.to_string_lossy(), &text)?)?;
        let rights = file.metadata().map(|old| old.permissions());
        files::write_atomic(&file, text)?;
        rights.into_iter().try_for_each(|rights| fs_err::set_permissions(&file, rights))?;
        Ok(outcome)
    }
}

/// Removes empty tables, except those with a comment above them.
fn drop_empty_tables(table: &mut Table) {
    table.retain(|_, item| {
        let Some(inner) = item.as_table_mut() else { return true };
        drop_empty_tables(inner);
        let above = inner.decor().prefix().and_then(|text| text.as_str());
        !inner.is_empty() || above.is_some_and(|text| text.contains('#'))
    });
}
