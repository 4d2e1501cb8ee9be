//! The kinds of value in a sweep file, each with its reader and its types in the schema.

use std::borrow::Cow;
use std::ops::Deref;

use anyhow::Result;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::capacity::Prices;
use super::node::{Kind, Node};
use super::read_lengths::{LONGEST, length};
use super::{read_requests, units};
use crate::space::Allowance;
use crate::workload::Length;

/// A section, with the place at which to report keys that do not go together.
pub struct At<T> {
    pub node: Node,
    value: T,
}

/// A section, or `true` for one with its defaults and `false` for none.
pub struct Switched<T>(pub Option<At<T>>);

impl<T: DeserializeOwned> At<T> {
    pub fn read(node: Node) -> Result<At<T>> {
        let value = T::deserialize(&node)?;
        Ok(At { node, value })
    }
}

impl<T: Default> Default for At<T> {
    fn default() -> At<T> {
        At {
            node: Node::default(),
            value: T::default(),
        }
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Implements serde's trait by a reader of nodes, and schemars' by an expression.
macro_rules! readable {
    ([$($generics:tt)*] $type:ty, $read:expr, $schema:expr) => {
        impl<'de, $($generics)*> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let read: fn(Node) -> Result<Self> = $read;
                read(Node::deserialize(from)?).map_err(D::Error::custom)
            }
        }

        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                let schema: fn(&mut SchemaGenerator) -> Schema = $schema;
                schema(generator)
            }
        }
    };
}

readable!([T: DeserializeOwned + JsonSchema] At<T>, At::read, |all| all.subschema_for::<T>());
readable!(
    [T: DeserializeOwned + JsonSchema] Switched<T>,
    |node| match node.switch() {
        Ok(false) => Ok(Switched(None)),
        Ok(true) => At::read(node.with(Kind::Map(Vec::new()))).map(Some).map(Switched),
        Err(_) => At::read(node).map(Some).map(Switched),
    },
    |all| json_schema!({"anyOf": [all.subschema_for::<T>(), {"type": "boolean"}]})
);

#[derive(Clone, Copy)]
pub struct Count<const LEAST: u32, const MOST: u32>(pub u32);

readable!(
    [const LEAST: u32, const MOST: u32] Count<LEAST, MOST>,
    |node| node.count(LEAST..=MOST).map(Count),
    |_| json_schema!({"type": "integer", "minimum": LEAST, "maximum": MOST})
);

macro_rules! values {
    ($($name:ident($inner:ty): $types:literal = $read:expr;)*) => {$(
        pub struct $name(pub $inner);

        impl Deref for $name {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.0
            }
        }

        readable!(
            [] $name,
            |node| ($read as fn(&Node) -> Result<$inner>)(&node).map($name),
            |_| json_schema!({"type": $types.split(' ').collect::<Vec<_>>()})
        );
    )*};
}

// The first five are read later, with what stands elsewhere in the file.
values! {
    Text(Node): "string" = keep;
    Amount(Node): "string number" = keep;
    Words(Node): "string array" = keep;
    Map(Node): "object" = keep;
    Any(Node): "object array string number boolean" = keep;
    Positive(f64): "number" = Node::positive;
    Seed(u64): "integer" = |node| node.read("a whole number from 0 up", units::count);
    Factor(f64): "number string" = factor;
    Burstiness(f64): "number" = |node| node.number_in("a number from 0.01 to 1000", 0.01..=1000.0);
    Temperature(f64): "number" = |node| node.number_in("a number from 0 up", 0.0..=f64::MAX);
    Duration(f64): "string number" = Node::positive_duration;
    Wait(f64): "string number" = |node| seconds(node, "a duration such as 90s, 10m or 6h", f64::MAX);
    Pause(f64): "string number" = |node| seconds(node, "a pause of up to a day, such as 5s", 86_400.0);
    SlurmTime(String): "string number" = slurm_time;
    Percent(f64): "string number" = units::percent;
    Headroom(f64): "string number" = |node| node.share(0.02..=2.0);
    QualityDrop(f64): "string number" = |node| node.share(0.001..=0.2);
    Tolerance(f64): "string number" = tolerance;
    Price(Prices): "string number object" = prices;
    Bytes(f64): "string" = |node| node.read("a size such as 96GiB", units::bytes);
    Bandwidth(f64): "string number" = units::gb_per_s;
    Devices(Vec<String>): "array string integer" = devices;
    Allowances(Vec<Allowance>): "array string" = allowances;
    Tokens(Length): "integer string array object" = |node| length(node, LONGEST, "tokens");
    Turns(Length): "integer string array object" = |node| length(node, 10_000, "turns");
    PromptLength(Length): "integer string array object" = prompt_length;
    ImageCount((u32, u32)): "integer string array object" = read_requests::image_count;
    ImageSizes(Vec<((u32, u32), f64)>): "string integer object" = read_requests::image_sizes;
    Adapters(Vec<(String, f64)>): "array object string" = read_requests::adapters;
    Body(serde_json::Map<String, Value>): "object string" = read_requests::extra_body;
}

fn keep(node: &Node) -> Result<Node> {
    Ok(node.clone())
}

fn seconds(node: &Node, wanted: &str, most: f64) -> Result<f64> {
    node.read(wanted, |text| {
        units::seconds(text, 1.0).filter(|seconds| *seconds <= most)
    })
}

fn factor(node: &Node) -> Result<f64> {
    node.read("a factor from 1 to 1000, such as 2.5", |text| {
        units::number(text.trim_end_matches(['x', '×']))
            .filter(|factor| (1.0..=1000.0).contains(factor))
    })
}

fn slurm_time(node: &Node) -> Result<String> {
    match node.text()? {
        // Slurm's own forms, in which a bare number is minutes.
        text if text.chars().all(|c| c.is_ascii_digit() || ":-".contains(c)) => Ok(text),
        _ => Ok((node.positive_duration()? / 60.0).ceil().to_string()),
    }
}

fn tolerance(node: &Node) -> Result<f64> {
    match node.share(0.01..=0.5)? {
        share @ 0.005..=0.5 => Ok(share),
        _ => Err(node.expected("a percentage from 0.5% to 50%")),
    }
}

fn prompt_length(node: &Node) -> Result<Length> {
    node.choice(&[("max", ())])
        .map(|()| Length::Max)
        .or_else(|_| length(node, LONGEST, "tokens (or `max`)"))
}

/// With the currency that stands before or after it.
fn prices(node: &Node) -> Result<Prices> {
    let Kind::Map(entries) = &node.kind else {
        let (amount, currency) = price(node)?;
        return Ok(Prices {
            gpu_hour_cost: Some(amount),
            currency,
            ..Prices::default()
        });
    };
    let mut all = Prices::default();
    for (gpu, node) in entries {
        let (amount, currency) = price(node)?;
        if currency.is_some() && all.currency.is_some() && currency != all.currency {
            return Err(node.error("give all prices in one currency"));
        }
        all.currency = all.currency.or(currency);
        all.by_gpu.insert(gpu.clone(), amount);
    }
    Ok(all)
}

fn price(node: &Node) -> Result<(f64, Option<String>)> {
    node.read(
        "a price above zero, such as 2.5, $2.50 or 2.50 EUR",
        |text| {
            let amount = text.trim_matches(|c: char| !c.is_ascii_digit() && !".-".contains(c));
            let name = text.replacen(amount, "", 1).trim().to_uppercase();
            let code = units::CURRENCY_SIGNS
                .iter()
                .find(|(_, sign)| *sign == name)
                .map_or(&*name, |(code, _)| code);
            let is_name = code.chars().count() == 3 && code.chars().all(char::is_alphabetic)
                || code.chars().count() <= 1 && code.chars().all(|c| !c.is_ascii());
            let amount = units::number(amount).filter(|amount| *amount > 0.0 && is_name)?;
            Some((amount, (!code.is_empty()).then(|| code.to_owned())))
        },
    )
}

fn devices(node: &Node) -> Result<Vec<String>> {
    let is_device = |text: &str| {
        text.parse::<u16>().is_ok() || text.starts_with("GPU-") || text.starts_with("MIG-")
    };
    let mut devices = Vec::new();
    for item in node.items()? {
        let device = item.read("a GPU's index or UUID", |text| {
            is_device(text).then(|| text.to_owned())
        })?;
        if devices.contains(&device) {
            return Err(item.error(format!("GPU {device} is listed twice")));
        }
        devices.push(device);
    }
    Ok(devices)
}

fn allowances(node: &Node) -> Result<Vec<Allowance>> {
    let names = [
        ("kv-fp8", Some(Allowance::KvFp8)),
        ("weights-fp8", Some(Allowance::WeightsFp8)),
        ("none", None),
    ];
    let mut allowed = Vec::new();
    for word in node
        .words()?
        .iter()
        .flat_map(|word| word.split(','))
        .filter(|word| !word.is_empty())
    {
        allowed.extend(
            node.with(Kind::Scalar(word.replace('_', "-").into()))
                .choice(&names)?,
        );
    }
    Ok(allowed)
}
