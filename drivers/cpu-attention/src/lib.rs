//! The CPU's attention, and its products of two views.
