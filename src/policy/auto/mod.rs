//! `sweep: auto`: asks what limits the best candidate so far, and proposes the change that should help most.

mod diagnosis;
mod explorer;
mod ladder;
mod layouts;
mod moves;
mod offspring;
mod opening;
mod parallelism;
mod prospect;
mod symptoms;

pub use explorer::{Explorer, Scope};
pub use layouts::{first_candidates, layouts};
pub use moves::possible_moves;
pub use offspring::inherit;
pub use opening::Proposal;
