//! Each way of naming the monitors and the key that works for `rados` works for all three programs.

use std::process::Command;

use osd_net_tests::cluster::{Cluster, UUID};
use osd_net_tests::daemon::Daemon;
use osd_net_tests::lab::{ceph_program, file, program, succeed};

const CONF: &str = "etc/ceph.conf";

/// The files of one way, and its flags.
struct Form {
    files: Vec<(String, String)>,
    flags: String,
}

/// Returns the ways for one entity. `etc` stands for /etc/ceph, and `here` for the working folder.
fn forms(cluster: &Cluster, name: &str) -> Vec<Form> {
    let (key, secret) = (
        cluster.ceph(&format!("auth get-key {name}")),
        cluster.file("secret").display().to_string(),
    );
    std::fs::write(&secret, &key).unwrap();
    let (monitors, keyring) =
        (format!("[global]\nmon_host = {}\n", cluster.ip), format!("[{name}]\nkey = {key}\n"));
    let form = |path: &str, text: String, keyring_of: Option<&str>, flags: &str| {
        let keyring =
            keyring_of.map(|cluster| (format!("etc/{cluster}.{name}.keyring"), keyring.clone()));
        Form {
            files: [(path.into(), text)].into_iter().chain(keyring).collect(),
            flags: flags.into(),
        }
    };
    vec![
        form(CONF, monitors.clone(), Some("ceph"), ""),
        form(CONF, format!("[global]\nmon_host = [{}]:3300\n", cluster.ip), Some("ceph"), ""),
        form(CONF, monitors.clone() + &keyring, None, ""),
        form(CONF, format!("{monitors}keyfile = {secret}\n"), None, ""),
        form(CONF, monitors.clone(), None, &format!("--keyfile {secret}")),
        form("etc/other.conf", monitors.clone(), Some("other"), "--cluster other"),
        form("here/ceph.conf", monitors.clone(), Some("ceph"), ""),
        form(".ceph/ceph.conf", monitors.clone(), Some("ceph"), ""),
    ]
}

impl Form {
    /// Writes the files into a new home, and returns shell text that runs its arguments there.
    fn install(&self, cluster: &Cluster) -> String {
        let home = tempfile::tempdir_in(cluster.file("")).unwrap().keep();
        ["etc", "here", ".ceph"].iter().for_each(|it| std::fs::create_dir(home.join(it)).unwrap());
        self.files.iter().for_each(|(path, text)| std::fs::write(home.join(path), text).unwrap());
        let mounted = r#"mount --bind ../etc /etc/ceph && exec "$@""#;
        format!(
            "cd {0}/here && exec env HOME={0} LAB={1} unshare --mount sh -c '{mounted}' sh",
            home.display(),
            file("").display()
        )
    }
}

pub(crate) async fn each_program_finds_the_cluster_and_the_key_where_rados_does(
    release: &'static str,
) {
    let cluster = Cluster::start(release, &[]);
    cluster.create_osd_1();
    for form in forms(&cluster, "client.admin") {
        let prefix = form.install(&cluster);
        let programs = [
            (ceph_program(release, "rados"), "-p bench ls"),
            (Command::new(program("bench-osd")), "--pool bench --ops 4"),
            (Command::new(program("osd-netctl")), "doctor"),
        ];
        for (program, words) in programs {
            let mut command = Command::new("sh");
            command.args(["-c", &format!(r#"{prefix} "$@" {words} {}"#, form.flags), "sh"]);
            succeed(command.arg(program.get_program()).args(program.get_args()));
        }
    }
    for form in forms(&cluster, "osd.1") {
        let flags =
            format!("-i 1 --join --volatile-ok --store null --osd-uuid {UUID} {}", form.flags);
        Daemon::start_under(&form.install(&cluster), &flags).stop();
    }
}
