//! The flags of an engine whose parser is Python's argparse.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::interface::Takes;
use super::knob::head;
use crate::domain::text;

/// Those of the checked release by what they take, and as `None` some that only other releases have.
pub struct FlagList(BTreeMap<&'static str, Option<Takes>>);

impl FlagList {
    /// From names that stand after headings such as `value:`.
    pub fn read(list: &'static str) -> FlagList {
        let (mut known, mut takes) = (BTreeMap::new(), None);
        for word in list.split_whitespace() {
            match word {
                "value:" => takes = Some(Takes::Value),
                "switch:" => takes = Some(Takes::Switch),
                "bare:" => takes = Some(Takes::Bare),
                "list:" => takes = Some(Takes::List),
                "repeated:" => takes = Some(Takes::Repeated),
                "json:" => takes = Some(Takes::Json),
                "older:" => takes = None,
                name => drop(known.insert(name, takes)),
            }
        }
        FlagList(known)
    }

    pub fn takes(&self, name: &str) -> Option<Takes> {
        *self.0.get(name)?
    }

    pub fn is_known(&self, name: &str) -> bool {
        self.0.contains_key(head(name))
    }

    pub fn nearest(&self, name: &str) -> Option<&'static str> {
        let current = self.0.keys().filter(|name| self.takes(name).is_some());
        text::nearest(head(name), current.copied())
    }

    /// The flag of this name, or else the only one that begins with it.
    pub fn complete(&self, start: &str) -> Option<&'static str> {
        let mut longer = (self.0)
            .range::<str, _>((Bound::Included(start), Bound::Unbounded))
            .map(|(name, _)| *name)
            .take_while(|name| name.starts_with(start));
        let first = longer.next()?;
        (first == start || longer.next().is_none()).then_some(first)
    }
}
