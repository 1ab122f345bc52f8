//! The verbs traits on libibverbs. The `ibverbs` crate has no shared receive queue, completion
//! channel or memory window, so most calls go to its `-sys` crate.

mod address;
mod context;
mod nic;
mod queue_pair;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys as ffi;

use self::context::Context;
use super::{Nic, Port, Sizes, Verbs};
use crate::memory::Region;

/// The devices of this host.
pub struct Libibverbs;

impl Verbs for Libibverbs {
    fn ports(&self) -> io::Result<Vec<Port>> {
        // It only works before the first registration, so it can't wait for a fork.
        let _ = prepare_for_fork();
        let mut ports = Vec::new();
        let mut failure = None;
        for device in &ibverbs::devices()? {
            let Some(name) = device.name().and_then(|name| name.to_str().ok()) else { continue };
            match Context::open(name).and_then(|context| context.ports(name)) {
                Ok(more) => ports.extend(more),
                Err(error) => failure = Some(error),
            }
        }
        // One broken device must not hide the others.
        failure.filter(|_| ports.is_empty()).map_or(Ok(ports), Err)
    }

    fn open(&self, device: &str, region: Arc<Region>, sizes: Sizes) -> io::Result<Arc<dyn Nic>> {
        Ok(Arc::new(nic::Card::new(Context::open(device)?, region, sizes)?))
    }
}

/// Has libibverbs keep its own queues out of a child process, on kernels that need that.
/// It fails if memory was registered before the first call.
pub fn prepare_for_fork() -> io::Result<()> {
    static OUTCOME: std::sync::OnceLock<c_int> = std::sync::OnceLock::new();
    // SAFETY: it takes no arguments, and `OnceLock` keeps it from racing with itself.
    check(*OUTCOME.get_or_init(|| unsafe { ffi::ibv_fork_init() }))
}

/// For the calls that return an errno. A few providers return -1 and set errno instead.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// An object of libibverbs, destroyed on drop. Declare it before those that it depends on.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe: its providers lock each queue.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `object` has just come from the call that `destroy` undoes, which set errno if it is null.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { object: NonNull::new(object).ok_or_else(io::Error::last_os_error)?, destroy })
    }

    fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the one owner, and it is destroyed once.
        if let Err(error) = check(unsafe { (self.destroy)(self.get()) }) {
            // With its dependents gone first, this fails only after the device has been removed.
            tracing::debug!("cannot destroy {}: {error}", std::any::type_name::<T>());
        }
    }
}
