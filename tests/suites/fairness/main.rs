//! That no healthy client is dropped, starved or made to wait for another. The conformance cases have the parts that
//! every stack must keep.

mod links;
mod policy;
mod sockets;
mod work;
mod workers;
