//! `simulate COUNT` runs that many seeds on every CPU. `simulate --trace SEED` shows one.

use osd_net_tests::sim::{self, Totals};

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let number = args.last().and_then(|text| text.parse::<u64>().ok());
    match (args.first().map(String::as_str), number) {
        (Some("--trace"), Some(seed)) => println!("{:?}", sim::run(seed, true)),
        (_, Some(count)) => {
            let threads = std::thread::available_parallelism().map_or(1, |it| it.get() as u64);
            let share = |n| {
                std::thread::spawn(move || {
                    sim::run_all(count * n / threads..count * (n + 1) / threads)
                })
            };
            let runs: Vec<_> = (0..threads).map(share).collect();
            let totals =
                runs.into_iter().fold(Totals::default(), |sum, run| sum + run.join().unwrap());
            println!("{count} seeds passed: {totals:?}");
        }
        _ => {
            eprintln!("usage: simulate COUNT, or simulate --trace SEED");
            std::process::exit(2);
        }
    }
}
