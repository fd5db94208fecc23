//! TOML that people write. Tables can be merged across files, and each value keeps its file and line.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::de::{DeserializeOwned, Deserializer, Visitor};
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};

use super::files;
use crate::diagnostic::{Error, Location, Result};

/// In a list that replaces another, this item stands for the one replaced.
const SPLICE: &str = "...";

/// The most keys and values in a file. Each takes some hundred bytes, so size alone is no bound on
/// memory.
const MOST_ITEMS: usize = 250_000;

/// Each file gets its own range of offsets, so that a span also tells which file it is from.
static NEXT_OFFSET: AtomicUsize = AtomicUsize::new(1);

/// A TOML table that is not yet decoded, with the files that its values came from.
#[derive(Debug, Clone, Default)]
pub struct Document {
    table: Arc<Table>,
    span: Range<usize>,
    sources: Vec<Arc<SourceFile>>,
}

#[derive(Debug)]
struct SourceFile {
    name: String,
    text: &'static str,
    offset: usize,
}

type Table = DeTable<'static>;
type Value = Spanned<DeValue<'static>>;

impl Document {
    pub const SIZE_LIMIT: u64 = 4 << 20;

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.to_string_lossy(), &files::read_text(path, Self::SIZE_LIMIT)?)
    }

    /// Parses `text`, and refuses a `format` that is newer than this release.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        // This count is an upper bound, since it includes these characters in strings and comments.
        if text.bytes().filter(|byte| b",=[{.".contains(byte)).count() > MOST_ITEMS {
            let problem = format!("{name} is above the limit of {MOST_ITEMS} keys and values");
            return Err(Error::new(problem).hint("keep long lists of data in files of their own"));
        }
        // Values borrow from the text. A command reads few files, so leaking their text costs little.
        let text: &'static str = text.trim_start_matches('\u{feff}').to_owned().leak();
        let parsed = DeTable::parse(text).map_err(|error| {
            error!("this is not valid TOML: {}", error.message()).at(Location::in_source(
                name,
                text,
                error.span().unwrap_or_default(),
            ))
        })?;
        let offset = NEXT_OFFSET.fetch_add(text.len() + 1, Ordering::Relaxed);
        let document = Self {
            table: shift_table(parsed.into_inner(), offset).into(),
            span: offset..offset,
            sources: vec![Arc::new(SourceFile { name: name.into(), text, offset })],
        };
        if let Some(format) = document.value("format")? {
            files::check_format(format).map_err(|error| error.at(document.locate(&["format"])))?;
        }
        Ok(document)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.table.keys().map(|key| key.get_ref().as_ref())
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// The table under `key`, which is empty when the key is absent.
    pub fn table(&self, key: &str) -> Result<Self> {
        match self.table.get(key) {
            None => Ok(self.with_table(DeTable::new(), self.span.clone())),
            Some(value) => self.as_table(key, value),
        }
    }

    /// Each table under `key`, with its name, in the order written.
    pub fn tables(&self, key: &str) -> Result<Vec<(String, Self)>> {
        let parent = self.table(key)?;
        parent.keys().map(|name| Ok((name.to_owned(), parent.table(name)?))).collect()
    }

    /// The items of the list of tables under `key`.
    pub fn list_of_tables(&self, key: &str) -> Result<Vec<Self>> {
        let Some(value) = self.table.get(key) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array().ok_or_else(|| {
            error!("`{key}` must be a list of tables").at(self.place(value.span()))
        })?;
        let items = items.iter().filter(|item| !is_splice(item));
        items.map(|item| self.as_table(key, item)).collect()
    }

    pub fn without(&self, keys: &[&str]) -> Self {
        let kept = self.table.iter().filter(|(key, _)| !keys.contains(&key.get_ref().as_ref()));
        let table = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
        self.with_table(table, self.span.clone())
    }

    /// Returns a copy in which a quoted key such as `"env.X"` is read as the dotted key `env.X`.
    pub fn with_dotted_keys(&self) -> Self {
        let mut table = DeTable::new();
        for (key, value) in self.table.iter() {
            let only = |name: &str, value| {
                DeTable::from_iter([(Spanned::new(key.span(), Cow::Owned(name.into())), value)])
            };
            let entry = match key.get_ref().split_once('.') {
                Some((outer, inner)) => {
                    let nested = DeValue::Table(only(inner, value.clone()));
                    only(outer, Spanned::new(key.span(), nested))
                }
                None => only(key.get_ref(), value.clone()),
            };
            merge_tables(&mut table, &entry);
        }
        self.with_table(table, self.span.clone())
    }

    /// Merges `over` deeply over this document. A list replaces the inherited one, unless its item
    /// `"..."` splices that in.
    pub fn under(&self, over: &Self) -> Self {
        let mut merged = self.clone();
        merge_tables(Arc::make_mut(&mut merged.table), &over.table);
        if !over.table.is_empty() {
            merged.span = over.span.clone();
        }
        let is_new =
            |source: &&Arc<SourceFile>| self.sources.iter().all(|s| s.offset != source.offset);
        merged.sources.extend(over.sources.iter().filter(is_new).cloned());
        merged
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        self.decode_value(Spanned::new(
            self.span.clone(),
            DeValue::Table(Table::clone(&self.table)),
        ))
    }

    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.table.get(key).map(|value| self.decode_value(value.clone())).transpose()
    }

    /// Refuses the first key that is not among `valid`.
    pub fn allow_only(&self, valid: &[&str]) -> Result<()> {
        let is_unknown = |key: &&Spanned<Cow<str>>| !valid.contains(&key.get_ref().as_ref());
        let Some(key) = self.table.keys().find(is_unknown) else { return Ok(()) };
        Err(Error::unknown("key", key.get_ref(), valid).at(self.place(key.span())))
    }

    /// Locates the value at `path`, or as much of the path as exists. In a list, a step is the value of
    /// an item.
    pub fn locate(&self, path: &[&str]) -> Option<Location> {
        let mut found = path.first().and_then(|key| self.table.get(*key));
        for step in path.iter().skip(1) {
            let inner = found.and_then(|value| match value.get_ref() {
                DeValue::Array(items) => {
                    let is_named = |item: &Value| item.get_ref().as_str() == Some(step);
                    let tables = items.iter().filter_map(|item| item.get_ref().as_table());
                    items.iter().chain(tables.flat_map(DeTable::values)).find(|item| is_named(item))
                }
                other => other.as_table()?.get(*step),
            });
            let Some(inner) = inner else { break };
            found = Some(inner);
        }
        self.place(found.map_or(self.span.clone(), Spanned::span))
    }

    /// Every string at any depth, with the key that holds it.
    pub fn strings(&self) -> Vec<(&str, &str)> {
        self.spanned_strings().into_iter().map(|(key, text, _)| (key, text)).collect()
    }

    /// Every string under `key` at any depth, with the name of the file that holds it.
    pub fn strings_by_file(&self, key: &str) -> Vec<(&str, &str)> {
        let own = self.spanned_strings().into_iter().filter(|found| found.0 == key);
        own.filter_map(|(_, text, span)| Some((text, &*self.source_of(&span)?.name))).collect()
    }

    /// Locates the first string that contains `text`.
    pub fn locate_text(&self, text: &str) -> Option<Location> {
        let (.., span) = self.spanned_strings().into_iter().find(|found| found.1.contains(text))?;
        let source = self.source_of(&span)?;
        let written = &source.text[span.start - source.offset..span.end - source.offset];
        let exact = written.find(text).map(|at| span.start + at..span.start + at + text.len());
        self.place(exact.unwrap_or(span))
    }

    /// Returns a copy in which each text that `read` takes for whole numbers is the list of those. In a
    /// list, they take its place.
    pub fn with_ranges(
        &self,
        read: &mut impl FnMut(&str) -> Result<Option<RangeInclusive<i64>>>,
    ) -> Result<Self> {
        let mut table = Table::clone(&self.table);
        for (key, value) in table.iter_mut() {
            let mut numbers_of = |item: &Value| {
                let Some(text) = item.get_ref().as_str() else { return Ok(None) };
                let range = read(text).map_err(|error| error.at(self.place(item.span())))?;
                let number = |number: i64| {
                    let parsed = DeValue::parse(number.to_string().leak()).ok()?;
                    Some(Spanned::new(item.span(), parsed.into_inner()))
                };
                Ok::<_, Error>(range.map(|range| Vec::from_iter(range.filter_map(number))))
            };
            *value.get_mut() = match value.get_ref() {
                DeValue::Table(_) => DeValue::Table(Arc::unwrap_or_clone(
                    self.as_table(key.get_ref(), value)?.with_ranges(read)?.table,
                )),
                DeValue::Array(items) => {
                    let mut all = Vec::new();
                    for item in items.iter() {
                        all.extend(numbers_of(item)?.unwrap_or_else(|| vec![item.clone()]));
                    }
                    DeValue::Array(all.into_iter().collect())
                }
                _ => match numbers_of(value)? {
                    Some(numbers) => DeValue::Array(numbers.into_iter().collect()),
                    None => continue,
                },
            };
        }
        Ok(self.with_table(table, self.span.clone()))
    }

    /// Returns each list at any depth by its dotted key, as one document per item that sets the key to
    /// it.
    pub fn alternatives(&self) -> Result<Vec<(String, Vec<Self>)>> {
        let mut found = Vec::new();
        for (key, value) in self.table.iter() {
            let name = key.get_ref();
            let only = |value: Value| {
                self.with_table(DeTable::from_iter([(key.clone(), value)]), key.span())
            };
            match value.get_ref() {
                DeValue::Array(items) => {
                    let items = items.iter().filter(|item| !is_splice(item));
                    found.push((name.to_string(), items.cloned().map(only).collect()));
                }
                DeValue::Table(_) => {
                    for (inner, choices) in self.as_table(name, value)?.alternatives()? {
                        let nest = |choice: Self| {
                            only(Spanned::new(
                                value.span(),
                                DeValue::Table(Arc::unwrap_or_clone(choice.table)),
                            ))
                        };
                        let choices = choices.into_iter().map(nest).collect();
                        found.push((format!("{name}.{inner}"), choices));
                    }
                }
                _ => {
                    return Err(error!("`{name}` must be a list of values")
                        .at(self.place(value.span()))
                        .hint(
                            "write it as `[1, 2, 4]`, or a range of whole numbers as `\"1..5\"`",
                        ));
                }
            }
        }
        Ok(found)
    }

    fn spanned_strings(&self) -> Vec<(&str, &str, Range<usize>)> {
        let mut found = Vec::new();
        let mut pending: Vec<(&str, &Value)> = entries(&self.table).rev().collect();
        while let Some((key, value)) = pending.pop() {
            match value.get_ref() {
                DeValue::String(text) => found.push((key, text.as_ref(), value.span())),
                DeValue::Array(items) => pending.extend(items.iter().rev().map(|item| (key, item))),
                // The `from` of an input `{ from, to }` counts as a value of the list that holds it.
                DeValue::Table(table) => {
                    let is_input = table.len() == 2
                        && table.contains_key("to")
                        && !["vars", "env"].contains(&key);
                    let owned =
                        |(own, value)| (if is_input && own == "from" { key } else { own }, value);
                    pending.extend(entries(table).rev().map(owned))
                }
                _ => {}
            }
        }
        found
    }

    fn as_table(&self, key: &str, value: &Value) -> Result<Self> {
        match value.get_ref() {
            DeValue::Table(table) => Ok(self.with_table(table.clone(), value.span())),
            other => Err(error!("`{key}` must be a table, not {}", other.type_str())
                .at(self.place(value.span()))),
        }
    }

    fn with_table(&self, table: Table, span: Range<usize>) -> Self {
        Self { table: table.into(), span, sources: self.sources.clone() }
    }

    fn decode_value<T: DeserializeOwned>(&self, mut value: Value) -> Result<T> {
        drop_splices(value.get_mut());
        let whole = value.span();
        T::deserialize(toml::de::ValueDeserializer::from(value))
            .map_err(|error| reword(error.message()).at(self.place(error.span().unwrap_or(whole))))
    }

    fn source_of(&self, span: &Range<usize>) -> Option<&SourceFile> {
        let holds = |s: &&SourceFile| (s.offset..=s.offset + s.text.len()).contains(&span.start);
        self.sources.iter().map(Arc::as_ref).find(holds)
    }

    fn place(&self, span: Range<usize>) -> Option<Location> {
        let SourceFile { name, text, offset } = self.source_of(&span)?;
        Some(Location::in_source(name, text, span.start - offset..span.end - offset))
    }
}

fn entries(table: &Table) -> impl DoubleEndedIterator<Item = (&str, &Value)> {
    table.iter().map(|(key, value)| (key.get_ref().as_ref(), value))
}

/// Rewords serde's error for a person who wrote TOML, and recovers the hints of an `Error` from its text.
fn reword(message: &str) -> Error {
    for (opening, kind) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        if let Some((name, valid)) =
            message.strip_prefix(opening).and_then(|m| m.rsplit_once("`, expected"))
        {
            return Error::unknown(kind, name, valid.split('`').skip(1).step_by(2));
        }
    }
    let mut message = message.replace("missing field", "missing key");
    for (rust, plain) in [
        ("expected u32", "expected a whole number, 0 or more"),
        ("expected u64", "expected a whole number, 0 or more"),
        ("expected a nonzero u32", "expected a whole number, 1 or more"),
        ("expected f64", "expected a number"),
        ("expected a sequence", "expected a list"),
        ("expected a map", "expected a table"),
        ("type: sequence", "type: a list"),
        ("type: map", "type: a table"),
    ] {
        message = message.replace(rust, plain);
    }
    let mut parts = message.split("; hint: ");
    let error = Error::new(parts.next().unwrap_or_default());
    parts.fold(error, Error::hint)
}

fn shift_table(table: Table, offset: usize) -> Table {
    let entry = |(key, value): (Spanned<Cow<'static, str>>, _)| {
        let span = key.span().start + offset..key.span().end + offset;
        (Spanned::new(span, key.into_inner()), shift(value, offset))
    };
    table.into_iter().map(entry).collect()
}

fn shift(value: Value, offset: usize) -> Value {
    let span = value.span().start + offset..value.span().end + offset;
    let shifted = match value.into_inner() {
        DeValue::Table(table) => DeValue::Table(shift_table(table, offset)),
        DeValue::Array(items) => {
            DeValue::Array(items.into_iter().map(|item| shift(item, offset)).collect())
        }
        other => other,
    };
    Spanned::new(span, shifted)
}

fn is_splice(item: &Value) -> bool {
    item.get_ref().as_str() == Some(SPLICE)
}

fn merge_tables(base: &mut Table, over: &Table) {
    for (key, value) in over.iter() {
        let Some(inherited) = base.get_mut(key.get_ref().as_ref()) else {
            base.insert(key.clone(), value.clone());
            continue;
        };
        match (inherited.get_mut(), value.get_ref()) {
            (DeValue::Table(base), DeValue::Table(over)) => merge_tables(base, over),
            (_, DeValue::Array(items)) => {
                let mut old = match inherited.get_ref() {
                    DeValue::Array(old) => old.to_vec(),
                    _ => vec![inherited.clone()],
                };
                // A second splice adds nothing, or else each layer could multiply the list.
                let expand = |item: &Value| {
                    if is_splice(item) { std::mem::take(&mut old) } else { vec![item.clone()] }
                };
                let spliced: DeArray = items.iter().flat_map(expand).collect();
                *inherited = Spanned::new(value.span(), DeValue::Array(spliced));
            }
            _ => *inherited = value.clone(),
        }
    }
}

/// Removes the splices that had no list to inherit. They stay until decoding, as a lower layer may still
/// come.
fn drop_splices(value: &mut DeValue<'static>) {
    match value {
        DeValue::Table(table) => table.iter_mut().for_each(|(_, v)| drop_splices(v.get_mut())),
        DeValue::Array(items) => {
            *items = std::mem::take(items).into_iter().filter(|item| !is_splice(item)).collect();
        }
        _ => {}
    }
}

/// The keys of a struct that derives `Deserialize`, for tables that fill several structs.
pub fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    struct KeyRecorder<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for KeyRecorder<'_> {
        type Error = serde::de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(serde::de::Error::custom("only the keys are wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            keys: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = keys;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut keys: &[&str] = &[];
    let _ = T::deserialize(KeyRecorder(&mut keys));
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        modules: Vec<String>,
        nodes: u32,
    }

    fn parse(name: &str, text: &str) -> Document {
        Document::parse(name, text).unwrap()
    }

    #[test]
    fn lists_replace_or_splice() {
        let base = parse("base", "modules = ['...', 'a', 'b']\nnodes = 1");
        let modules = |over| base.under(&parse("over", over)).decode::<Sample>().unwrap().modules;
        assert_eq!(modules("modules = ['c']"), ["c"]);
        assert_eq!(modules("modules = ['c', '...', 'd']"), ["c", "a", "b", "d"]);
    }

    #[test]
    fn a_mistake_is_shown_in_the_file_that_holds_it() {
        let base = parse("base", "\u{feff}modules = []\r\nnodes = 1\r\n");
        assert_eq!(base.decode::<Sample>().unwrap().nodes, 1);
        let error = base.under(&parse("over", "\n\nnods = 2")).decode::<Sample>().unwrap_err();
        let place = error.location().unwrap();
        assert_eq!((place.file.as_str(), place.line), ("over", 3));
        assert_eq!(error.hints(), ["did you mean `nodes`?"]);
    }

    #[test]
    fn a_newer_format_is_refused() {
        assert!(Document::parse("f", "format = 2").unwrap_err().message().contains("newer"));
    }
}
