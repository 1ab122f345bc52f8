//! Makes each Rust snippet of the README and the manual a doctest.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/embedding.md")]
mod embedding {}

#[doc = include_str!("../../docs/peering.md")]
mod peering {}

#[doc = include_str!("../../docs/serving.md")]
mod serving {}

#[doc = include_str!("../../docs/client.md")]
mod client {}

#[doc = include_str!("../../docs/requests.md")]
mod requests {}

#[doc = include_str!("../../docs/disks.md")]
mod disks {}

#[doc = include_str!("../../docs/rdma-memory.md")]
mod rdma_memory {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}
