//! One part of a server that became worse.

use serde::Serialize;

use crate::estimate::Change;

/// A part that moved by less than this share is not named. Set on development seeds, above the scatter of equal nights.
pub const NOTABLE: f64 = 0.06;

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    pub part: &'static str,
    /// Of its time or its size; for hits and throttling, in points.
    pub change_pct: f64,
    /// The ends of its 90% interval, which are the change itself for what was counted.
    pub change_pct_low: f64,
    pub change_pct_high: f64,
    pub text: String,
}

impl Cause {
    pub fn measured(part: &'static str, change: Change, text: String) -> Cause {
        Cause {
            part,
            change_pct: 100.0 * change.share,
            change_pct_low: 100.0 * change.low,
            change_pct_high: 100.0 * change.high,
            text,
        }
    }

    pub fn counted(part: &'static str, share: f64, text: String) -> Cause {
        Cause::measured(
            part,
            Change {
                share,
                low: share,
                high: share,
            },
            text,
        )
    }
}
