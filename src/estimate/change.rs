//! One capacity against another: gains, ties and the gate.

use serde::Serialize;

use crate::stats::Z90;

/// One rate against another, with the 90% interval of the difference. 0.1 is 10% more.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Change {
    pub share: f64,
    pub low: f64,
    pub high: f64,
}

impl Change {
    /// A regression is a drop beyond both the noise and the threshold. There is none only where the interval rules it out.
    pub fn outcome(&self, threshold: f64) -> Outcome {
        if self.high < 0.0 && -self.share > threshold {
            Outcome::Regression
        } else if -self.low <= threshold {
            Outcome::NoRegression
        } else {
            Outcome::Inconclusive
        }
    }

    /// `error` is the relative standard error of the ratio.
    pub fn new(ratio: f64, error: f64) -> Change {
        Change {
            share: ratio - 1.0,
            low: ratio * (-Z90 * error).exp() - 1.0,
            high: ratio * (Z90 * error).exp() - 1.0,
        }
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:+.1}%", 100.0 * self.share)?;
        if self.low < self.high {
            write!(
                f,
                " ({:+.1}% to {:+.1}%)",
                100.0 * self.low,
                100.0 * self.high
            )
        } else {
            Ok(())
        }
    }
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    NoRegression,
    Inconclusive,
    Regression,
}
