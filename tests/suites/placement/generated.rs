//! Random hierarchies, rules and tunables, which `crushtool` compiles.

use std::fmt::Write;

use fastrand::Rng;
use osd_net::Bytes;
use osd_net::cluster::{OsdMap, PgId};

use osd_net_tests::lab::{ceph_program, succeed};

use crate::{compare, osdmaptool};

const SEEDS: u64 = 60;

/// Each rule's type, and its steps between `take` and `emit`.
const RULES: [(&str, &[&str]); 10] = [
    ("replicated", &["chooseleaf firstn 0 type host"]),
    ("replicated", &["choose firstn 0 type osd"]),
    ("replicated", &["choose firstn 2 type rack", "chooseleaf firstn 2 type host"]),
    (
        "replicated",
        &["chooseleaf firstn 1 type rack", "emit", "take root", "chooseleaf firstn -1 type host"],
    ),
    (
        "replicated",
        &[
            "set_choose_tries 3",
            "set_chooseleaf_tries 4",
            "set_chooseleaf_vary_r 2",
            "chooseleaf firstn 0 type rack",
        ],
    ),
    ("replicated", &["set_chooseleaf_tries 5", "chooseleaf indep 0 type host"]),
    ("replicated", &["choose indep 0 type osd"]),
    ("replicated", &["choose indep 2 type rack", "chooseleaf indep 3 type host"]),
    ("msr_firstn", &["choosemsr 3 type host", "choosemsr 2 type osd"]),
    ("msr_indep", &["choosemsr 2 type rack", "choosemsr 2 type host", "choosemsr 2 type osd"]),
];

/// Writes a CRUSH map as text.
struct Generator {
    rng: Rng,
    text: String,
    /// Whether the map may have the buckets and tunables of old clusters.
    is_legacy: bool,
    /// The id and the number of items of each straw2 bucket.
    straw2_buckets: Vec<(i32, usize)>,
    last_id: i32,
}

impl Generator {
    fn crush_map(seed: u64, osds: usize) -> String {
        let mut it = Self {
            rng: Rng::with_seed(seed),
            text: String::new(),
            is_legacy: seed % 3 == 1,
            straw2_buckets: Vec::new(),
            last_id: 0,
        };
        it.tunables();
        let mut items: Vec<_> = (0..osds).map(|id| format!("osd.{id}")).collect();
        for (id, name) in items.iter().enumerate() {
            writeln!(it.text, "device {id} {name} class {}", ["hdd", "ssd"][id % 2]).unwrap();
        }
        it.text += "type 0 osd\ntype 1 host\ntype 2 rack\ntype 3 root\n";
        for kind in ["host", "rack"] {
            let size = it.rng.usize(2..12);
            items = items
                .chunks(size)
                .enumerate()
                .map(|(index, items)| it.bucket(kind, format!("{kind}{index}"), items))
                .collect();
        }
        it.bucket("root", "root".into(), &items);

        let (kind, steps) = RULES[seed as usize % RULES.len()];
        let class = if !it.is_legacy && it.rng.bool() { "class ssd" } else { "" };
        writeln!(
            it.text,
            "rule it {{\nid 0\ntype {kind}\nstep take root {class}\nstep {}\nstep emit\n}}",
            steps.join("\nstep ")
        )
        .unwrap();
        it.choose_args();
        it.text
    }

    fn tunables(&mut self) {
        for (name, modern, legacy) in [
            ("choose_local_tries", 0, 2),
            ("choose_local_fallback_tries", 0, 5),
            ("choose_total_tries", 50, 19),
            ("chooseleaf_descend_once", 1, 0),
            ("chooseleaf_vary_r", 1, 0),
            ("chooseleaf_stable", 1, 0),
            ("straw_calc_version", 1, 0),
        ] {
            writeln!(
                self.text,
                "tunable {name} {}",
                if self.is_legacy && self.rng.bool() { legacy } else { modern }
            )
            .unwrap();
        }
    }

    fn bucket(&mut self, kind: &str, name: String, items: &[String]) -> String {
        let algorithms = ["straw2", "straw", "list", "tree", "uniform"];
        let algorithm =
            algorithms[if self.is_legacy { self.rng.usize(..algorithms.len()) } else { 0 }];
        self.last_id -= 1;
        if algorithm == "straw2" {
            self.straw2_buckets.push((self.last_id, items.len()));
        }
        writeln!(self.text, "{kind} {name} {{\nid {}\nalg {algorithm}\nhash 0", self.last_id)
            .unwrap();
        for item in items {
            let weight = match algorithm {
                "uniform" => 1.0,
                "straw2" if self.rng.u8(..20) == 0 => 0.0,
                _ => 0.1 + self.rng.f32() * 9.0,
            };
            writeln!(self.text, "item {item} weight {weight:.3}").unwrap();
        }
        self.text += "}\n";
        name
    }

    /// Gives half of the maps the weights for each position that Ceph's balancer can set.
    fn choose_args(&mut self) {
        if self.is_legacy || self.rng.bool() {
            return;
        }
        self.text += "choose_args 1 {\n";
        for (id, len) in &self.straw2_buckets {
            let mut weights =
                || (0..*len).map(|_| format!("{:.3} ", 0.1 + self.rng.f32())).collect::<String>();
            let sets = format!("[ {}] [ {}]", weights(), weights());
            writeln!(self.text, "{{ bucket_id {id} weight_set [ {sets} ] }}").unwrap();
        }
        self.text += "}\n";
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn maps_of_up_to_a_thousand_osds_are_placed_as_osdmaptool_places_them() {
    let folder = tempfile::tempdir().unwrap();
    let [text, crush, file] = ["crush.txt", "crush", "osdmap"].map(|name| folder.path().join(name));
    for seed in 0..SEEDS {
        let mut rng = Rng::with_seed(seed);
        let (osds, pg_bits) = [(4, 6), (20, 4), (70, 2), (1000, 0)][rng.usize(..4)];
        std::fs::write(&text, Generator::crush_map(seed, osds)).unwrap();
        succeed(ceph_program("20", "crushtool").arg("-c").arg(&text).arg("-o").arg(&crush));
        let size = rng.u8(1..7);
        osdmaptool(
            &file,
            &format!(
                "--clobber --createsimple {osds} --with-default-pool --pg-bits {pg_bits} --pgp-bits {pg_bits} --osd-pool-default-size {size}"
            ),
        );
        // The tool saves its marks only together with another change.
        let import = format!("--import-crush {}", crush.display());
        osdmaptool(&file, &format!("--mark-up-in {import}"));
        for _ in 0..2 {
            osdmaptool(&file, &format!("--mark-out {} {import}", rng.usize(..osds)));
        }
        let map = OsdMap::decode(&std::fs::read(&file).unwrap().into()).unwrap();
        assert_eq!(map.up_osds().count(), osds);
        assert!(compare(&map, &file, &format!("seed {seed}")) >= 256);
    }
}

#[test]
#[cfg_attr(not(feature = "lab"), ignore = "it needs the lab")]
fn a_rule_with_an_unknown_step_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("osdmap");
    osdmaptool(&file, "--createsimple 3 --with-default-pool");
    let mut bytes = std::fs::read(&file).unwrap();
    let take_and_choose = [1, -1, 0, 6i32].map(i32::to_le_bytes).concat();
    let at = bytes.windows(16).position(|window| window == take_and_choose).unwrap();
    bytes[at + 12] = 99;
    let error =
        OsdMap::decode(&Bytes::from(bytes)).unwrap().pg_mapping(PgId::new(1, 0)).unwrap_err();
    assert!(
        error.to_string().contains("PG 1.0 cannot be placed") && error.to_string().contains("99"),
        "{error}"
    );
}
