//! How much of a busy device a session asks for.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

/// A session's share of a busy device, beside its user's other sessions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Priority {
    /// Four times the normal share.
    Interactive,
    /// The normal share.
    #[default]
    Normal,
    /// A quarter of the normal share, beside other users too.
    Batch,
}
