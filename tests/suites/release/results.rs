//! Observes the JSON that `bench-osd` and `osd-netctl doctor` print, and the files that `bench-osd`
//! saves.

use std::path::Path;

use osd_net_tests::lab::finish;
use serde_json::Value;

use crate::programs::Programs;
use crate::surface::Surface;

/// On any host, these flags cause a fallback with a reason, and a finding with a fix.
const NO_DEVICE: &str = "--ms-type async+rdma --ms-async-rdma-device-name absent";

/// Records the keys of each output. It also leaves in `folder` one file of each kind that
/// `bench-osd compare` reads.
pub(crate) fn observe(programs: &Programs, folder: &Path) -> Surface {
    let mut surface = Surface::default();
    // Some of these runs fail on purpose, and still print their results.
    let mut run = |subject: &str, line: &str| {
        let output = finish(programs.command(line).arg("--json").current_dir(folder));
        let printed: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{line}: {}", String::from_utf8_lossy(&output.stderr)));
        surface.add_json(&format!("output {subject}: "), &printed);
        printed
    };
    let daemons = [programs.daemon(""), programs.daemon("--store-size 1K")];
    let [healthy, full] = daemons.each_ref().map(|it| it.addr);
    let both = format!("--addr {healthy},{full} --ops 20 {NO_DEVICE}");
    // On a busy machine this run may start no operation, so it is not the one that is compared.
    run("bench-osd", &format!("bench-osd {both} --rate 1000"));
    let printed = run("bench-osd", &format!("bench-osd {both} --save targets.json"));
    std::fs::write(folder.join("printed.json"), format!("{printed}\n")).unwrap();
    let sweep = format!("sweep --addr {healthy} --sizes 4K --depths 1,2 --ops 20");
    run("bench-osd sweep", &format!("bench-osd {sweep} --rate 100 --save sweep.json"));
    run("bench-osd compare", "bench-osd compare targets.json printed.json");
    run("osd-netctl doctor", &format!("osd-netctl doctor {NO_DEVICE}"));

    for name in ["targets.json", "sweep.json"] {
        surface.add_json("file bench-osd --save: ", &read(&folder.join(name)));
    }
    surface
}

pub(crate) fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}
