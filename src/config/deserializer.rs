//! Lets serde read a `Node` as people type it, with errors that say where they are.

use serde::de::value::{Error, MapDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Visitor};

use super::node::{Node, canonical_key};
use super::schema::advice;

impl<'de> IntoDeserializer<'de> for &Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Node {
    /// Its entries, whose keys must be among `known`.
    fn fields(&self, known: &[&str]) -> anyhow::Result<Vec<(String, &Node)>> {
        let mut fields: Vec<(String, &Node)> = Vec::new();
        for (typed, node) in self.entries()? {
            let key = canonical_key(typed);
            // Keys that begin with `x-` or a dot hold anchors for use elsewhere in the file.
            if key.starts_with("x-") || key.starts_with('.') {
                continue;
            } else if !known.contains(&key.as_str()) {
                return Err(node.error(format!("unknown key; {}", advice(&key, known))));
            } else if fields.iter().any(|(other, _)| *other == key) {
                return Err(node.error("this key is given twice; keep one"));
            }
            fields.push((key, node));
        }
        Ok(fields)
    }
}

impl<'de> Deserializer<'de> for &Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.text().map_err(Error::custom)?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.switch().map_err(Error::custom)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.is_null() {
            true => visitor.visit_none(),
            false => visitor.visit_some(self),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = self.entries().map_err(Error::custom)?.iter();
        visitor.visit_map(MapDeserializer::new(
            entries.map(|(key, node)| (key.clone(), node)),
        ))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // A value that asks for a `Node` gets this one, with its place in the file.
        if name == "Node" {
            let copy = serde_json::to_value(self).and_then(|it| it.deserialize_map(visitor));
            return copy.map_err(Error::custom);
        }
        let fields = self.fields(known).map_err(Error::custom)?;
        visitor.visit_map(MapDeserializer::new(fields.into_iter()))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let choices: Vec<(&str, &str)> = variants.iter().map(|name| (*name, *name)).collect();
        let chosen = self.choice(&choices).map_err(Error::custom)?;
        visitor.visit_enum(chosen.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct identifier ignored_any
    }
}
