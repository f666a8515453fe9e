//! The `WIRECM_*` environment variables.

#![forbid(unsafe_code)]

mod fault;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fmt};

use log::LevelFilter;

pub use self::fault::{CmMessage, Faults, Share};
use crate::sys::fork::PerProcess;
use crate::sys::{self, Errno, Result};

/// Linux's limit on the name of a network interface.
const MAX_NETDEV_NAME: usize = 15;
const MAX_DEVICES: usize = 16;
const MAX_PORTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub backend: BackendChoice,
    /// Each built-in device, as the list of its ports.
    pub devices: Vec<Vec<PortSpec>>,
    /// Whether local RoCE traffic goes through shared memory, which has no packets to harm.
    pub shm: bool,
    pub log: LevelFilter,
    /// The pcapng file that packets are added to.
    pub capture: Option<PathBuf>,
    pub faults: Faults,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendChoice {
    Auto,
    Kernel,
    Soft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    Roce,
    Iwarp,
    Infiniband,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSpec {
    pub kind: PortKind,
    /// The one interface whose addresses the port takes; without it, all of them.
    pub netdev: Option<String>,
}

/// A variable whose value cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    variable: &'static str,
    value: String,
    takes: &'static str,
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:?} is not understood: it takes {}", self.variable, self.value, self.takes)
    }
}

impl std::error::Error for Invalid {}

/// The process's settings, read at the first call. A bad value is reported once, and is `EINVAL`.
pub fn get() -> Result<&'static Settings> {
    static SETTINGS: PerProcess<Option<Settings>> = PerProcess::new();
    let settings = SETTINGS.get_or_init(|| {
        Settings::from_environment()
            .inspect(|settings| sys::stderr::start_logging(settings.log))
            .inspect_err(|invalid| sys::stderr::say(format_args!("{invalid}")))
            .ok()
    });
    settings.as_ref().ok_or(Errno::INVAL)
}

impl Settings {
    pub fn from_environment() -> Result<Self, Invalid> {
        Self::read(Variables(&|name| env::var_os(name).filter(|_| !sys::is_secure_execution())))
    }

    /// Reads the variables that `lookup` finds.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, Invalid> {
        Self::read(Variables(&|name| lookup(name).map(OsString::from)))
    }

    fn read(variables: Variables<'_>) -> Result<Self, Invalid> {
        let default_device = vec![PortSpec { kind: PortKind::Roce, netdev: None }];
        let faults = variables.read("WIRECM_FAULT", Faults::SYNTAX, Faults::parse)?;
        let faults = faults.unwrap_or_default();
        Ok(Self {
            backend: variables
                .read("WIRECM_BACKEND", "auto, kernel or soft", backend)?
                .unwrap_or(BackendChoice::Auto),
            devices: variables
                .read(
                    "WIRECM_DEVICES",
                    "roce, iwarp or ib, each with an optional :netdev; \
                     ',' separates up to 16 devices and '+' up to 8 ports of one",
                    devices,
                )?
                .unwrap_or(vec![default_device]),
            shm: variables.read("WIRECM_SHM", "0 or 1", switch)?.unwrap_or(true)
                && !faults.harm_packets(),
            log: variables
                .read("WIRECM_LOG", "off, error, warn, info, debug or trace", |text| {
                    text.parse().ok()
                })?
                .unwrap_or(LevelFilter::Warn),
            capture: variables.path("WIRECM_CAPTURE"),
            faults,
        })
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn read<T>(
        &self,
        variable: &'static str,
        takes: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Invalid> {
        let value = (self.0)(variable).map(|value| value.to_string_lossy().into_owned());
        match value.filter(|value| !value.trim().is_empty()) {
            None => Ok(None),
            Some(value) => parse(value.trim()).map(Some).ok_or(Invalid { variable, value, takes }),
        }
    }

    /// A file's name need not be UTF-8.
    fn path(&self, variable: &str) -> Option<PathBuf> {
        let value = (self.0)(variable)?;
        let name = value.as_bytes().trim_ascii();
        (!name.is_empty()).then(|| OsStr::from_bytes(name).into())
    }
}

fn keyword<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())).map(|&(_, value)| value)
}

fn backend(text: &str) -> Option<BackendChoice> {
    use BackendChoice::{Auto, Kernel, Soft};
    keyword(text, &[("auto", Auto), ("kernel", Kernel), ("soft", Soft)])
}

fn switch(text: &str) -> Option<bool> {
    keyword(text, &[("0", false), ("1", true)])
}

fn devices(text: &str) -> Option<Vec<Vec<PortSpec>>> {
    list(text, ',', MAX_DEVICES, |device| list(device, '+', MAX_PORTS, port))
}

fn list<T>(
    text: &str,
    separator: char,
    most: usize,
    item: impl Fn(&str) -> Option<T>,
) -> Option<Vec<T>> {
    text.split(separator).map(item).collect::<Option<Vec<T>>>().filter(|items| items.len() <= most)
}

fn port(text: &str) -> Option<PortSpec> {
    use PortKind::{Infiniband, Iwarp, Roce};
    let (kind, netdev) = match text.split_once(':') {
        Some((kind, netdev)) => (kind, Some(netdev_name(netdev.trim())?)),
        None => (text, None),
    };
    let kind = keyword(kind, &[("roce", Roce), ("iwarp", Iwarp), ("ib", Infiniband)])?;
    Some(PortSpec { kind, netdev })
}

fn netdev_name(name: &str) -> Option<String> {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:".contains(c);
    ((1..=MAX_NETDEV_NAME).contains(&name.len()) && !name.contains(forbidden))
        .then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, value: &str) -> Result<Settings, Invalid> {
        Settings::parse(|name| (name == variable).then(|| value.to_owned()))
    }

    #[test]
    fn empty_means_unset() {
        assert_eq!(with("WIRECM_DEVICES", " "), Settings::parse(|_| None));
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        assert_eq!(with("WIRECM_BACKEND", " Soft ").unwrap().backend, BackendChoice::Soft);
        assert_eq!(with("WIRECM_LOG", "DEBUG ").unwrap().log, LevelFilter::Debug);
        let port = |kind, netdev: Option<&str>| PortSpec { kind, netdev: netdev.map(Into::into) };
        assert_eq!(
            with("WIRECM_DEVICES", "IB : eth0 + roce:eth1 , iWARP").unwrap().devices,
            [
                vec![port(PortKind::Infiniband, Some("eth0")), port(PortKind::Roce, Some("eth1"))],
                vec![port(PortKind::Iwarp, None)],
            ]
        );
    }

    #[test]
    fn a_captures_name_keeps_its_bytes() {
        let name = OsStr::from_bytes(b"/tmp/Caf\xe9/trace.pcapng");
        let lookup = |variable: &str| (variable == "WIRECM_CAPTURE").then(|| name.to_owned());
        assert_eq!(Settings::read(Variables(&lookup)).unwrap().capture, Some(name.into()));
        assert_eq!(with("WIRECM_CAPTURE", " ").unwrap().capture, None);
    }

    #[test]
    fn a_bad_value_names_its_variable_and_what_it_takes() {
        let message = with("WIRECM_SHM", "maybe").unwrap_err().to_string();
        assert_eq!(message, "WIRECM_SHM=\"maybe\" is not understood: it takes 0 or 1");
        for devices in ["rocket", "roce,", "roce:", "+ib", "roce:a b", "roce:sixteen-letters-"] {
            assert!(with("WIRECM_DEVICES", devices).is_err(), "{devices}");
        }
    }
}
