//! Measures how the rate and the CPU time follow the load: a sweep over depths, and a light load.

use osd_net_tests::daemon::Daemon;

use crate::ceilings::bare_sockets;
use crate::{at_least, at_most, medians, quantile, rounds};

/// Some are no power of two, since a cliff can lie between those.
const SIZES: [usize; 9] =
    [4 << 10, 16 << 10, 24 << 10, 40_000, 64 << 10, 100_000, 256 << 10, 1 << 20, 4 << 20];
const DEPTHS: [usize; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

pub(crate) fn run() {
    let start = |dispatch: &str| {
        Daemon::start(&format!("--auth-service-required none --store null --dispatch {dispatch}"))
    };
    let daemon = start("inline");
    println!(
        "TCP on loopback: writes of fresh data a second at each depth, and the worst ratio to half the depth"
    );
    println!("   size{}  worst   bare", DEPTHS.map(|depth| format!("{depth:9}")).concat());
    let worst_of_size = |size: usize| {
        let ours = |depth| {
            let flags =
                format!("--size {size} --depth {depth} --fresh-data --warmup 0.05 --seconds 0.15");
            daemon.bench(&flags)["ops_per_sec"].as_f64().unwrap()
        };
        let (rates, worst) = sweep(rounds(9), ours);
        let ops = (200 << 20) / size.max(32 << 10);
        let (_, bare) = sweep(rounds(3), |depth| bare_sockets(size, depth, ops.max(2 * depth)));
        println!("{size:7}{} {worst:6.2} {bare:6.2}", rates.map(|it| format!("{it:9.0}")).concat());
        worst
    };
    let worst = SIZES.into_iter().map(worst_of_size).fold(f64::MAX, f64::min);
    at_least("The share of the rate that doubling the depth keeps", worst, 0.85);

    for dispatch in ["inline", "queued"] {
        let daemon = start(dispatch);
        let [share] = medians(rounds(3), || {
            let before = daemon.process.cpu_time();
            let seconds = daemon.bench("--rate 2000 --seconds 2")["seconds"].as_f64().unwrap();
            [(daemon.process.cpu_time() - before).as_secs_f64() / seconds]
        });
        at_most(&format!("The daemon's share of a core at 2,000 a second, {dispatch}"), share, 0.1);
    }
}

/// Returns the median rate at each depth, and the least share of it that doubling the depth keeps.
fn sweep(rounds: usize, rate: impl Fn(usize) -> f64) -> ([f64; 8], f64) {
    let sweeps: Vec<_> = (0..rounds).map(|_| DEPTHS.map(&rate)).collect();
    let median = |of: &dyn Fn(&[f64; 8]) -> f64| quantile(sweeps.iter().map(of).collect(), 0.5);
    // Each run is compared with the one just before it, because the machine drifts.
    let kept = (1..DEPTHS.len()).map(|n| median(&|sweep| sweep[n] / sweep[n - 1]));
    (std::array::from_fn(|n| median(&|sweep| sweep[n])), kept.fold(f64::MAX, f64::min))
}
