//! Mistakes that would crash a real board or silently spoil its results.

use parking_lot::Mutex;

/// The rule that a [`Violation`] broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    /// The NPU read a cache line that was dirty or had never been synced to the device.
    UnsyncedRead,
    /// The NPU wrote a dirty line, whose write-back would land on the result.
    DirtyWrite,
    /// A sync from the device threw away what the CPU had written.
    DiscardedWrite,
    /// A sync had no size, no direction, or a range past the buffer's end.
    EmptySync,
    /// The NPU touched an address outside every live buffer.
    Unmapped,
    /// A job ran between a reset and the next power-off, on a kernel that leaves the MMU off then.
    MmuOff,
    /// The kernel was handed a pointer to an unknown or destroyed buffer.
    StaleObject,
    /// The task array was of the wrong kind, too short, or changed during the submit.
    TaskArray,
    /// A submit's mask, counts, flags or timeout would hang a core.
    SubmitFields,
    /// The job waited for something other than the DPU's pair of interrupts.
    InterruptMask,
    /// A program was misaligned, lacked its trailer or link, or started the wrong blocks.
    Program,
    /// Memory that a running job uses was written by another core, another job or the CPU.
    Race,
    /// A task relied on registers or operands that an earlier one left on the chip.
    OnChipState,
    /// A buffer or file was released while in use, or twice.
    Lifetime,
    /// A request was one of those known to wedge boards or to harm other users.
    Forbidden,
    /// A card node was opened, or a request went to another driver's node.
    WrongNode,
    /// A `rocket` job or buffer was malformed, incompletely listed or too large.
    RocketJob,
    /// The registers describe something other than a plain matrix product.
    Unsupported,
    /// Size fields disagree with each other or are out of range.
    FieldRange,
    /// The data and weight banks do not add up to twelve.
    BankSum,
    /// The task's rows do not fit the data banks.
    DataBanks,
    /// One kernel group does not fit the weight banks.
    WeightBanks,
    /// One kernel group fits the weight banks too tightly.
    WeightMargin,
    /// One `rknpu` job took fp16 weights from several buffers, which makes the NPU unreliable.
    ScatteredWeights,
}

/// One mistake, with the values that show it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{check}: {detail}")]
pub struct Violation {
    /// The rule.
    pub check: Check,
    /// What happened.
    pub detail: String,
}

impl Check {
    pub(crate) fn broken(self, detail: impl Into<String>) -> Violation {
        Violation { check: self, detail: detail.into() }
    }
}

/// Returns a violation of the named check unless the condition holds.
macro_rules! require {
    ($condition:expr, $check:ident, $($detail:tt)+) => {
        if !$condition {
            return Err($crate::Check::$check.broken(format!($($detail)+)));
        }
    };
}
pub(crate) use require;

/// The record of a board's violations. Nothing clears it, so no fallback can hide one.
#[derive(Default)]
pub(crate) struct Record(Mutex<Vec<Violation>>);

impl Record {
    /// Bounds the memory of a daemon that makes the same mistake on every request.
    const KEPT: usize = 1000;

    pub fn add(&self, violation: Violation) {
        tracing::error!("a real board would have crashed or computed rubbish: {violation}");
        let mut violations = self.0.lock();
        if violations.len() < Self::KEPT {
            violations.push(violation);
        }
    }

    /// Records the outcome of a check that the hardware carries on after.
    pub fn note(&self, outcome: Result<(), Violation>) {
        outcome.unwrap_or_else(|violation| self.add(violation));
    }

    pub fn all(&self) -> Vec<Violation> {
        self.0.lock().clone()
    }
}
