//! What Ork's plug-ins have in common.
//!
//! A plug-in lives in someone else's program, its [`HostLibrary`], whose own CPU code computes whatever the
//! daemon does not. It reads its [`Route`] from the environment, keeps a [`Link`] to a daemon that
//! may restart, and counts its work in a [`Tally`] for `ork-client run`. When it takes a model, it tells
//! the user of that model's [`Placement`].

mod link;
mod notices;
mod placement;
mod route;
mod start;
mod tally;

pub use link::{Link, TakenModel};
pub use notices::{HostLibrary, Topic, say};
pub use placement::{NpuFit, Placement, percentage};
pub use route::Route;
pub use start::{REQUIRE_VARIABLE, connect, give_up, is_required, wait_for_daemon};
pub use tally::{Event, Tally};
