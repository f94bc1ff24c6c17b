//! Counting what is in use, and refusing what would pass a limit.
//!
//! A session can end at any point, even by a panic, and must then give back all that it had. So an amount is
//! held as a [`Charge`], which leaves its [`Meter`] when it is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use ork_protocol::{ErrorKind, Refusal};

use crate::scheduler::UserAccount;

/// How much of one resource is in use. Clones count together.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<AtomicUsize>);

/// An amount that counts on a [`Meter`] until it is dropped.
#[derive(Debug)]
pub struct Charge {
    meter: Meter,
    amount: usize,
}

/// A limit, with the configuration key that sets it.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Count(&'static str, usize),
    Bytes(&'static str, usize),
}

impl Limit {
    /// A limit that is absent unless configured.
    pub fn optional_bytes(key: &'static str, size: Option<ByteSize>) -> Self {
        Self::Bytes(key, size.map_or(usize::MAX, to_usize))
    }
}

impl Meter {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Counts an amount that some other meter has already allowed.
    pub fn add(&self, amount: usize) -> Charge {
        self.0.fetch_add(amount, Relaxed);
        Charge { meter: self.clone(), amount }
    }

    pub fn charge(&self, amount: usize, limit: Limit) -> Result<Charge, Refusal> {
        let (Limit::Count(key, most) | Limit::Bytes(key, most)) = limit;
        let used = self.0.fetch_update(Relaxed, Relaxed, |used| {
            used.checked_add(amount).filter(|&sum| sum <= most)
        });
        used.map(|_| Charge { meter: self.clone(), amount }).map_err(|used| {
            let [amount, used, most] = [amount, used, most].map(|value| match limit {
                Limit::Count(..) => value.to_string(),
                Limit::Bytes(..) => bytes(value).to_string(),
            });
            ErrorKind::Limit.because(format!(
                "no room for {amount} more: {used} of {most} in use; free some, or raise `{key}` in the configuration"
            ))
        })
    }
}

impl Charge {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Takes over another charge on the same meter.
    pub fn absorb(&mut self, mut other: Self) {
        self.amount += std::mem::take(&mut other.amount);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.amount, Relaxed);
    }
}

/// What one user's sessions hold between them.
#[derive(Debug, Default)]
pub struct User {
    pub sessions: Meter,
    pub regions: Meter,
    pub region_bytes: Meter,
    pub weights: Meter,
    pub weight_bytes: Meter,
    pub graph_nodes: Meter,
    pub queued_work: Meter,
    pub account: Arc<UserAccount>,
}

/// A size, for showing.
pub fn bytes(size: usize) -> ByteSize {
    ByteSize(size as u64)
}

pub fn to_usize(size: ByteSize) -> usize {
    size.as_u64().try_into().unwrap_or(usize::MAX)
}

/// An empty list with room for `len` values, or a refusal where `Vec` would abort the process.
pub fn try_vec<T>(len: usize) -> Result<Vec<T>, Refusal> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        ErrorKind::Limit.because(format!("the system refused {}", bytes(len * size_of::<T>())))
    })?;
    Ok(values)
}
