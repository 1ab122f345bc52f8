//! Measures what `osd-netctl watch` takes with a large map.
//!
//! The monitor is the test kit's, and each OSD is a plain messenger that answers every command. Nothing uses cephx.

use std::time::{Duration, Instant};

use osd_net::{Config, Connection, EntityAddr, EntityName, Message, Network, Policy};
use osd_net_tests::daemon::command;
use osd_net_tests::lab::{Process, free_addr};
use osd_net_tests::metrics::scrape;
use osd_net_tests::namespaces::Hosts;

use crate::at_most;

const OSDS: u32 = 1000;
const OSDS_PER_HOST: u32 = 10;
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
const SCRAPES: usize = 4;

/// Returns the packets and the bytes that this thread's loopback has carried.
fn traffic() -> [u64; 2] {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let line = table.lines().find_map(|line| line.trim().strip_prefix("lo:")).unwrap();
    let numbers: Vec<u64> = line.split_whitespace().map(|it| it.parse().unwrap()).collect();
    [numbers[1], numbers[0]]
}

pub(crate) fn run() {
    std::thread::spawn(|| {
        let _own_loopback = Hosts::with_count(0);
        osd_net_tests::lab::shell("ip link set lo mtu 1500");
        osd_net_tests::wait::block_on(measure());
    })
    .join()
    .unwrap();
}

async fn measure() {
    crate::overheads::raise_file_limit();
    let network = Network::new(&Config::new().with("ms_async_spin", "false").unwrap()).unwrap();
    let (mut osds, mut addrs) = (Vec::new(), Vec::new());
    for id in 0..OSDS {
        let answer =
            |client: &Connection, it: Message| _ = client.reply(Message::new(98).with_tid(it.tid));
        let osd = network
            .messenger(EntityName::osd(id))
            .default_policy(Policy::stateless_server())
            .build(answer);
        let addr: EntityAddr =
            format!("127.0.1.{}:{}", id / OSDS_PER_HOST + 1, 6800 + id % OSDS_PER_HOST)
                .parse()
                .unwrap();
        addrs.push(osd.bind(addr).await.unwrap());
        osds.push(osd);
    }
    let monitor = osd_net::internals::monitor_of(&network, &addrs);
    let (mon_host, metrics) =
        (monitor.bind("127.0.0.1:3300".parse().unwrap()).await.unwrap(), free_addr("127.0.0.1"));
    let watch = Process::spawn(&mut command(
        "osd-netctl",
        &format!("watch --no-config-file -m {mon_host} --prometheus-addr {metrics}"),
    ));
    let resident = || {
        procfs::process::Process::new(watch.0.id() as i32).unwrap().status().unwrap().vmrss.unwrap()
    };
    println!("osd-netctl watch with {OSDS} OSDs, scraped every {SCRAPE_INTERVAL:?}");
    for _ in 0..2 {
        let (began, cpu_before, before) = (Instant::now(), watch.cpu_time(), traffic());
        let mut good = 0;
        for _ in 0..SCRAPES {
            tokio::time::sleep(SCRAPE_INTERVAL).await;
            good = scrape(metrics).matches("verdict=\"ok\"").count();
        }
        let [packets, bytes] =
            [0, 1].map(|n| (traffic()[n] - before[n]) as f64 / began.elapsed().as_secs_f64());
        println!(
            "{good} paths are ok; {packets:.0} packets and {:.1} Mbit a second; {} KiB resident",
            bytes * 8e-6,
            resident()
        );
        at_most(
            "Its share of a core",
            (watch.cpu_time() - cpu_before).div_duration_f64(began.elapsed()),
            0.05,
        );
    }
}
