//! What Ork's plug-ins have in common.
//!
//! A plug-in lives in someone else's program, its [`Host`], whose own CPU code computes whatever the
//! daemon does not. It reads its [`Route`] from the environment, keeps a [`Link`] to a daemon that
//! may restart, and counts its work in a [`Tally`] for `ork-client run`.

mod link;
mod notices;
mod route;
mod tally;

pub use link::Link;
pub use notices::{Host, Topic, say};
pub use route::Route;
pub use tally::Tally;
