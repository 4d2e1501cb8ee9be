//! A number of tokens or turns that each request draws anew.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::domain::text;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Length {
    /// Uniform, with both ends included. A fixed length has equal ends.
    Between(u32, u32),
    /// Such ranges, with shares that add up to 1.
    Shares(Vec<((u32, u32), f64)>),
    /// All the room that the output leaves in the context.
    Max,
}

/// The index of the share in which `luck`, from 0 to 1, falls.
pub fn pick(shares: impl Iterator<Item = f64> + Clone, luck: f64) -> usize {
    let mut left = luck * shares.clone().sum::<f64>();
    let last = shares.clone().count().saturating_sub(1);
    let is_passed = |share: &f64| {
        left -= share;
        left >= 0.0
    };
    shares.take(last).take_while(is_passed).count()
}

impl Length {
    /// The least and the most. `Max` has none until the context is known.
    pub fn bounds(&self) -> Option<(u32, u32)> {
        match self {
            Length::Between(low, high) => Some((*low, *high)),
            Length::Shares(shares) => shares
                .iter()
                .map(|(range, _)| *range)
                .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
            Length::Max => None,
        }
    }

    pub fn mean(&self) -> Option<f64> {
        let middle = |(low, high): (u32, u32)| f64::from(low).midpoint(high.into());
        match self {
            Length::Shares(shares) => Some(
                shares
                    .iter()
                    .map(|(range, share)| share * middle(*range))
                    .sum(),
            ),
            other => other.bounds().map(middle),
        }
    }

    /// The range to draw from. `luck` is asked only where there are several.
    pub fn range(&self, luck: impl FnOnce() -> f64) -> Option<(u32, u32)> {
        match self {
            Length::Shares(shares) => {
                Some(shares.get(pick(shares.iter().map(|it| it.1), luck()))?.0)
            }
            other => other.bounds(),
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Length::Between(low, high) if low == high => write!(f, "{low}"),
            Length::Between(low, high) => write!(f, "{low}-{high}"),
            Length::Shares(shares) => {
                let part = |((low, high), share): &((u32, u32), f64)| {
                    format!(
                        "{}: {}%",
                        Length::Between(*low, *high),
                        text::figure(100.0 * share)
                    )
                };
                write!(
                    f,
                    "{{{}}}",
                    shares.iter().map(part).collect::<Vec<_>>().join(", ")
                )
            }
            Length::Max => f.write_str("max"),
        }
    }
}
