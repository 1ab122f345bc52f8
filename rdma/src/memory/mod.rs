//! Memory that a device reads and writes, and the types that say who may touch which part.

mod arena;
mod region;

pub use arena::{Arena, Buffer};
pub use region::{Extent, Region, Span};
