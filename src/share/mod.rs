//! Which candidates share a start, and what a shared start says about a candidate's own. Pure.

mod finalists;
mod groups;
mod own_start;

pub use finalists::{corrections, finalist_task};
pub use groups::{group, is_unsupported, same_server};
pub use own_start::{Cramped, as_on_own_start, without_graph_gain};
