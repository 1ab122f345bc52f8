//! Registered memory, and the types that say who may touch which part of it.
//!
//! Each device registers one [`MemoryRegion`] when it is opened, so the data path never calls
//! `ibv_reg_mr`. Ownership of the bytes is then split in two steps:
//!
//! 1. The region is cut into [`Extent`]s, one for each pool.
//! 2. An [`Arena`] allocates [`Buffer`]s from its extent.
//!
//! An [`Sge`] is only an address and a length, and owns nothing.

mod arena;
mod region;
mod sge;

pub use arena::{Arena, Buffer};
pub use region::{Extent, MemoryRegion};
pub use sge::Sge;
