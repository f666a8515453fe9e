//! `wirecm doctor`: which back end would be chosen and why, what is in the way, and a self-test.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::fs::Access;
use rustix::process::{Resource, geteuid, getrlimit};
use serde::Serialize;
use wirecm::ibv::{self, Choice};
use wirecm::settings::{BackendChoice, Settings};
use wirecm::sys::netlink::Netlink;
use wirecm::wire::roce;

use crate::cm::Channel;
use crate::installation::Installation;
use crate::options::Options;
use crate::output::{Result, table};
use crate::{devices, self_test};

const CM_NODE: &str = "/dev/infiniband/rdma_cm";
/// Less than this stops many programs on hardware.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;

#[derive(Default, Serialize)]
pub struct Report {
    pub healthy: bool,
    backend: Option<&'static str>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    verdict: Verdict,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Some programs will not work.
    Warning,
    Problem,
}

pub fn examine(options: &Options) -> Report {
    let mut report = Report::default();
    report.installation();
    match options.apply() {
        Ok(settings) => {
            let choice = report.backend(&settings);
            match choice {
                Choice::Kernel => report.kernel(),
                Choice::Builtin => report.udp_port(),
            }
            if report.devices(choice) {
                report.self_tests();
            }
        }
        Err(failure) => report.note("settings", Verdict::Problem, failure.message),
    }
    report.healthy = report.checks.iter().all(|check| check.verdict != Verdict::Problem);
    report
}

impl Report {
    fn note(&mut self, name: &'static str, verdict: Verdict, detail: impl Display) {
        self.checks.push(Check { name, verdict, detail: detail.to_string() });
    }

    fn installation(&mut self) {
        match Installation::find() {
            Ok(Installation { library, view: Some(_), .. }) => {
                self.note("library", Verdict::Ok, library.display());
            }
            Ok(Installation { library, .. }) => {
                let lack = "was not built by meson, so `run` shows no devices in /sys and /dev";
                self.note("library", Verdict::Warning, format!("{} {lack}", library.display()));
            }
            Err(failure) => self.note("library", Verdict::Problem, failure.message),
        }
    }

    fn backend(&mut self, settings: &Settings) -> Choice {
        let choice = Choice::of(settings.backend);
        let name = if choice == Choice::Kernel { "kernel" } else { "soft" };
        let present = match ibv::kernel_devices().join(", ") {
            none if none.is_empty() => "the kernel has no RDMA device".to_owned(),
            names => format!("the kernel has {names}"),
        };
        let detail = match settings.backend {
            BackendChoice::Auto => format!("{name}, because {present}"),
            _ => format!("{name}, because WIRECM_BACKEND says so; {present}"),
        };
        self.backend = Some(name);
        self.note("back end", Verdict::Ok, detail);
        choice
    }

    fn kernel(&mut self) {
        if !ibv::system::is_installed() {
            let advice = "is missing: install libibverbs1 and ibverbs-providers";
            self.note("libibverbs", Verdict::Problem, advice);
        }
        match rustix::fs::access(CM_NODE, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => self.note("kernel CM", Verdict::Ok, CM_NODE),
            Err(errno) => {
                let advice =
                    "load rdma_ucm, give a container /dev/infiniband, or use --backend soft";
                self.note("kernel CM", Verdict::Problem, format!("{CM_NODE}: {errno}; {advice}"));
            }
        }
        let limit = getrlimit(Resource::Memlock).current;
        if let Some(limit) = limit.filter(|&limit| limit < AMPLE_LOCKED_MEMORY) {
            let detail = format!("only {} KiB can be registered; raise `ulimit -l`", limit >> 10);
            self.note("locked memory", Verdict::Warning, detail);
        }
    }

    /// Binding the port to find out would take packets from those who share it.
    fn udp_port(&mut self) {
        let tables = ["/proc/self/net/udp", "/proc/self/net/udp6"].map(fs::read_to_string);
        let suffix = format!(":{:04X}", roce::PORT);
        let holder = |line: &str| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            let (address, user, inode) = (fields.get(1)?, fields.get(7)?, fields.get(9)?);
            address.ends_with(&suffix).then(|| user.parse::<u32>().ok().filter(|_| *inode != "0"))
        };
        let holders: Vec<_> =
            tables.iter().flatten().flat_map(|table| table.lines()).filter_map(holder).collect();
        let consequence = "so RoCE reaches only this network namespace";
        let (verdict, detail) = match holders.iter().find(|&&user| user != Some(geteuid().as_raw()))
        {
            Some(Some(user)) => {
                (Verdict::Warning, format!("is held by user {user}, {consequence}"))
            }
            Some(None) => (Verdict::Warning, format!("is held by the kernel (rxe), {consequence}")),
            None if holders.is_empty() => (Verdict::Ok, "is free".into()),
            None => (Verdict::Ok, "is held by this user, whose wirecm processes share it".into()),
        };
        self.note("UDP port", verdict, format!("{} {detail}", roce::PORT));
    }

    /// Says whether any port is active.
    fn devices(&mut self, choice: Choice) -> bool {
        let all = match devices::list() {
            Ok(devices) => devices.0,
            Err(failure) => {
                self.note("devices", Verdict::Problem, failure.message);
                return false;
            }
        };
        let mut any_active = false;
        for device in &all {
            if let Some(error) = &device.error {
                self.note("device", Verdict::Problem, format!("{}: {error}", device.name));
            }
            for devices::Port { number, protocol, state, .. } in &device.ports {
                let verdict = if state == "active" { Verdict::Ok } else { Verdict::Warning };
                any_active |= verdict == Verdict::Ok;
                self.note(
                    "port",
                    verdict,
                    format!("{} port {number}: {protocol}, {state}", device.name),
                );
            }
        }
        if choice == Choice::Kernel {
            let listed = |name: &String| all.iter().any(|device| device.name == *name);
            for name in ibv::kernel_devices().iter().filter(|name| !listed(name)) {
                let advice =
                    "its node in /dev/infiniband or its provider (ibverbs-providers) is missing";
                self.note(
                    "device",
                    Verdict::Warning,
                    format!("verbs do not list {name}: {advice}"),
                );
            }
        }
        if !any_active {
            self.note("devices", Verdict::Problem, "no port is active");
        }
        any_active
    }

    /// Tests each port that has an address of this host, or else loopback.
    fn self_tests(&mut self) {
        let mut tested = BTreeSet::new();
        for address in own_addresses() {
            if let Ok(Some(port)) = port_of(address)
                && tested.insert(port.clone())
            {
                self.self_test(address, &port);
            }
        }
        if tested.is_empty() {
            self.self_test((Ipv4Addr::LOCALHOST, 0).into(), "loopback");
        }
    }

    fn self_test(&mut self, address: SocketAddr, port: &str) {
        let (verdict, outcome) = match self_test::run(address) {
            Ok(()) => (Verdict::Ok, "connected, sent a message and disconnected".into()),
            Err(failure) => (Verdict::Problem, failure.message),
        };
        self.note("self-test", verdict, format!("{} on {port}: {outcome}", address.ip()));
    }
}

/// Those that need no scope, IPv4 first.
fn own_addresses() -> Vec<SocketAddr> {
    let addresses = Netlink::new().and_then(|netlink| netlink.addresses()).unwrap_or_default();
    let mut all: Vec<IpAddr> = addresses.iter().map(|address| address.ip).collect();
    all.retain(|ip| !ip.is_loopback());
    all.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(IpAddr::is_ipv6);
    all.into_iter().map(|ip| (ip, 0).into()).collect()
}

fn port_of(address: SocketAddr) -> Result<Option<String>> {
    let channel = Channel::new()?;
    let mut id = channel.id()?;
    id.bind(address)?;
    Ok(id.port().map(|(device, port)| format!("{} port {port}", device.name())))
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |check: &Check| {
            let verdict = match check.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Problem => "PROBLEM",
            };
            vec![verdict.into(), check.name.into(), check.detail.clone()]
        };
        table(f, 0, &self.checks.iter().map(row).collect::<Vec<_>>())
    }
}
