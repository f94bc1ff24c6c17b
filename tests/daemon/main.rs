//! The daemon as its clients see it.

mod config;
mod conversation;
mod lifecycle;
mod process;
mod products;
mod support;
