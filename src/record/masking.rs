//! Keeps what looks like a secret out of a record, and so out of every report.

use std::borrow::Cow;

use indexmap::IndexMap;

use super::Record;
use crate::host::{Digest, secrets};
use crate::recipe::Scalar;

/// A shorter secret is not searched for, since it could be a part of an ordinary word.
const SHORTEST_SOUGHT: usize = 4;

impl Record {
    /// Masks the secrets in this record, and returns whether there was any.
    pub fn mask_secrets(&mut self) -> bool {
        let mut has_secret = self.mask_named_values();
        for words in
            [&mut self.command, &mut self.restart, &mut self.launcher, &mut self.request.options]
        {
            let written = words.clone();
            secrets::mask_words(words);
            has_secret |= *words != written;
        }
        for (name, value) in &mut self.variables {
            if let Cow::Owned(masked) = secrets::mask_value(name, value) {
                (*value, has_secret) = (masked, true);
            }
        }
        let options = self.packages.iter_mut().map(|package| &mut package.options);
        for values in [&mut self.vars, &mut self.point, &mut self.case].into_iter().chain(options) {
            has_secret |= mask_values(values);
        }
        has_secret
    }

    /// Masks the value of each secret in `vars` wherever a placeholder has put it.
    fn mask_named_values(&mut self) -> bool {
        let values = self.vars.iter().map(|(name, value)| (name, value.to_string()));
        let is_secret = |(name, value): &(&String, String)| {
            value.len() >= SHORTEST_SOUGHT && secrets::mask_value(name, value) == secrets::MASK
        };
        let found: Vec<String> = values.filter(is_secret).map(|(_, value)| value).collect();
        let lists =
            [&mut self.command, &mut self.restart, &mut self.launcher, &mut self.request.options];
        for text in lists.into_iter().flatten().chain(self.variables.values_mut()) {
            found.iter().for_each(|secret| *text = text.replace(secret, secrets::MASK));
        }
        let holds_one = |word: &String| found.iter().any(|secret| word.contains(secret));
        if let Some(call) = self.call.as_mut().filter(|it| it.arguments.iter().any(holds_one)) {
            let call = std::sync::Arc::make_mut(call);
            call.is_masked = true;
            for text in &mut call.arguments {
                found.iter().for_each(|secret| *text = text.replace(secret, secrets::MASK));
            }
        }
        !found.is_empty()
    }
}

/// Masks each secret but adds two digits of its digest, so that the points of a sweep can be told apart.
fn mask_values(values: &mut IndexMap<String, Scalar>) -> bool {
    let mut has_secret = false;
    for (name, value) in values {
        let text = value.to_string();
        if let Cow::Owned(masked) = secrets::mask_value(name, &text) {
            let tag = format!("{}{}", secrets::MASK, &Digest::default().add(&text).short()[..2]);
            (*value, has_secret) = (Scalar::Text(masked.replacen(secrets::MASK, &tag, 1)), true);
        }
    }
    has_secret
}
