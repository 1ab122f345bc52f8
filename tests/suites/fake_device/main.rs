//! What only the fake fabric can show: the quirks of cards, and faults that depend on the order of events.

mod cards;
mod ceph_gids;
mod faults;
mod rails;
mod stalls;
mod support;
