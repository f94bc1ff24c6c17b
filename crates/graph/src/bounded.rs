//! Reading the lists in a description, whose lengths the sender chooses.

use std::marker::PhantomData;

use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{MAX_INPUTS, MAX_NODES, Node, View};

pub fn temporaries<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    from.deserialize_seq(List { name: "temporary", limit: MAX_NODES, item: PhantomData })
}

pub fn nodes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Node>, D::Error> {
    from.deserialize_seq(List { name: "node", limit: MAX_NODES, item: PhantomData })
}

pub fn inputs<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<View>, D::Error> {
    from.deserialize_seq(List { name: "input", limit: MAX_INPUTS, item: PhantomData })
}

/// A decoded item takes up to eight times as much memory as its shortest encoding. So reading stops
/// at one more than the limit, which is enough for the check to refuse the graph.
struct List<T> {
    name: &'static str,
    limit: usize,
    item: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "a list with an item for each {}", self.name)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::with_capacity(list.size_hint().unwrap_or(0).min(self.limit + 1));
        while items.len() <= self.limit {
            match list.next_element() {
                Ok(Some(item)) => items.push(item),
                Ok(None) => return Ok(items),
                Err(why) => {
                    return Err(Error::custom(format!("{} {}: {why}", self.name, items.len())));
                }
            }
        }
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(items)
    }
}
