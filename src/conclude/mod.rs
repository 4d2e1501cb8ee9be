//! What a run's trials come to: the winner, the size of a fleet, and the verdict against another run.

mod cautions;
mod changes;
mod finalists;
pub mod frontier;
pub mod gate;
mod near_miss;
mod operation;
pub mod predicted;
mod rank;
mod ranking;
mod rejudged;
mod requirement;
mod row;
mod servers;
mod sizing;
mod summary;
pub mod trend;
mod what_if;

pub use changes::Step;
pub use finalists::{best_for_all, best_lossless, unproven_leaders};
pub use operation::{LEAST_DRAIN_S, Operation};
pub use rank::{ranking, share_to_lead, tie_rule, tied, wrongly_pruned};
pub use ranking::{Ranking, Untried};
pub use rejudged::Rejudged;
pub use requirement::{Requirement, standings};
pub use row::Row;
pub use servers::BestOfServer;
pub use sizing::Sizing;
pub use summary::Summary;
pub use what_if::what_if;
