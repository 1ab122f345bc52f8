//! Starts the set-up thread and the polling threads, and stops them in the right order.

use std::io;
use std::sync::{Arc, mpsc};

use osd_net_msgr::thread::{self, Name, Thread};

use super::poll_set::PollSet;
use super::poller::Poller;
use super::registry::DeviceRegistry;
use super::setup_thread;
use crate::device::Settings;
use crate::transport::{SetupJob, SetupQueue};

/// The running threads, which are joined on drop.
///
/// The order of the fields matters. The set-up thread is joined first, because its last QPs can
/// drain only while the CQs are being polled.
pub(super) struct Threads {
    pub(super) setup: SetupQueue,
    _setup_thread: Thread,
    pollers: Vec<PollerThread>,
}

struct PollerThread {
    poll_set: Arc<PollSet>,
    _thread: Thread,
}

impl Threads {
    /// Starts the set-up thread, and one polling thread for each of the registry's poll sets.
    pub(super) fn start(registry: &Arc<DeviceRegistry>, settings: &Settings) -> io::Result<Self> {
        let ((setup, jobs), setup_registry) = (SetupQueue::new(), registry.clone());
        let run_setup = move || setup_thread::run(&jobs, &setup_registry);
        let _setup_thread = thread::spawn(Name::Single("rdma-setup"), "rdma-setup", run_setup)?;
        let mut threads = Self { setup, _setup_thread, pollers: Vec::new() };
        let mut cpus = settings.poller_cpus.iter().copied().cycle();
        for poll_set in &registry.poll_sets {
            let poller = Poller::new(poll_set.clone(), threads.setup.clone(), settings.spin);
            let (cpu, (pin_result_sender, pin_result)) = (cpus.next(), mpsc::channel());
            let _thread = thread::spawn(Name::Single("rdma-polling"), "rdma-poller", move || {
                let _ = pin_result_sender.send(cpu.map_or(Ok(()), thread::pin_to));
                poller.run();
            })?;
            threads.pollers.push(PollerThread { poll_set: poll_set.clone(), _thread });
            if let Ok(Err(error)) = pin_result.recv() {
                tracing::warn!("ms_async_rdma_polling_cores: {error}");
            }
        }
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.setup.submit(SetupJob::Stop);
    }
}

impl Drop for PollerThread {
    fn drop(&mut self) {
        self.poll_set.stop();
    }
}
