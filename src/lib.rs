//! The Ork daemon.
