//! `wirecm ps`: the listeners and connections of this user's processes on built-in devices.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SocketAddrUnix;
use serde::Serialize;
use wirecm::soft::status::SOCKET_PREFIX;
use wirecm::sys::{self, Errno, Fd, unix};

use crate::output::{Doing, Result, table};

/// For all the processes together. One that takes longer is stopped, or in a debugger.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize)]
#[serde(transparent)]
pub struct Entries(Vec<Entry>);

/// An id with its QP, or either alone.
#[derive(Clone, Default, Serialize)]
struct Entry {
    pid: i32,
    command: String,
    state: String,
    device: Option<String>,
    port: Option<u8>,
    port_space: Option<String>,
    local: Option<String>,
    peer: Option<String>,
    qp: Option<Qp>,
}

#[derive(Clone, Serialize)]
struct Qp {
    number: u32,
    r#type: String,
    state: String,
    link: Option<String>,
    peer_number: Option<u32>,
    sends: u64,
    sent_bytes: u64,
    receives: u64,
    received_bytes: u64,
}

pub fn list() -> Result<Entries> {
    let sockets = fs::read("/proc/self/net/unix").doing("read /proc/self/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let listeners: BTreeSet<Listener<'_>> = sockets.lines().filter_map(Listener::parse).collect();
    let mut entries = Vec::new();
    // Few enough for any limit on descriptors.
    for listeners in Vec::from_iter(listeners).chunks(128) {
        let asked: Vec<_> = listeners.iter().filter_map(Listener::ask).collect();
        let deadline = Instant::now() + PATIENCE;
        for (pid, socket) in asked {
            let command = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            let command = command.trim_end().replace(char::is_control, "?");
            let process = Entry { pid, command, ..Entry::default() };
            match socket.map_or(Err(Errno::TIMEDOUT), |socket| answer(&socket, deadline)) {
                Ok(text) => entries.extend(read_entries(&process, &text)),
                Err(Errno::TIMEDOUT) => {
                    entries.push(Entry { state: "not answering".into(), ..process })
                }
                // It has ended since.
                Err(_) => {}
            }
        }
    }
    entries.sort_by_key(|entry| entry.pid);
    Ok(Entries(entries))
}

/// A process's status socket.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Listener<'a> {
    name: &'a str,
    inode: &'a str,
}

impl<'a> Listener<'a> {
    /// Reads a line of `/proc/net/unix`.
    fn parse(line: &'a str) -> Option<Self> {
        const LISTENING: &str = "00010000";
        let (fields, name) = line.split_once(" @")?;
        let fields: Vec<&str> = fields.split_whitespace().collect();
        let [_, _, _, LISTENING, _, _, inode] = fields[..] else { return None };
        name.starts_with(SOCKET_PREFIX).then_some(Self { name, inode })
    }

    /// The process and a connection to it, unless it has gone or is another user's. There is no
    /// connection if earlier questions, still unanswered, have filled its queue.
    fn ask(&self) -> Option<(i32, Option<Fd>)> {
        let socket = unix::connect(&SocketAddrUnix::new_abstract_name(self.name.as_bytes()).ok()?);
        let (pid, uid) = match &socket {
            Ok(socket) => unix::credentials(socket).map(|peer| (peer.pid, peer.uid)).ok()?,
            Err(Errno::AGAIN) => self.holder()?,
            Err(_) => return None,
        };
        (uid == rustix::process::geteuid().as_raw()).then_some((pid, socket.ok()))
    }

    /// Searches every process's descriptors for the socket, and returns a process and its user.
    fn holder(&self) -> Option<(i32, u32)> {
        let socket = PathBuf::from(format!("socket:[{}]", self.inode));
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let pid = process.file_name().to_str()?.parse().ok()?;
            let mut fds = fs::read_dir(process.path().join("fd")).ok()?.flatten();
            fds.find(|fd| fs::read_link(fd.path()).is_ok_and(|target| target == socket))?;
            Some((pid, process.metadata().ok()?.uid()))
        })
    }
}

fn answer(socket: &Fd, deadline: Instant) -> sys::Result<String> {
    let left = deadline.saturating_duration_since(Instant::now()).try_into().unwrap_or_default();
    if poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&left))? == 0 {
        return Err(Errno::TIMEDOUT);
    }
    let file = unix::peek_descriptor(socket)?;
    let file = file.as_fd().try_clone_to_owned().map(fs::File::from);
    file.and_then(io::read_to_string).map_err(sys::from_io)
}

struct Fields<'a>(BTreeMap<&'a str, &'a str>);

impl Fields<'_> {
    fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    fn qp(&self) -> Option<Qp> {
        Some(Qp {
            number: self.get("qpn")?,
            r#type: self.get("type")?,
            state: self.get("state")?,
            link: self.get("link"),
            peer_number: self.get("peer_qpn"),
            sends: self.get("sends")?,
            sent_bytes: self.get("sent_bytes")?,
            receives: self.get("receives")?,
            received_bytes: self.get("received_bytes")?,
        })
    }
}

fn read_entries(process: &Entry, text: &str) -> Vec<Entry> {
    let lines = |word: &'static str| {
        let chosen = text.lines().filter_map(move |line| line.strip_prefix(word));
        chosen.map(|line| {
            Fields(line.split('\t').filter_map(|field| field.split_once('=')).collect())
        })
    };
    let entry = |fields: &Fields<'_>, state, qp| Entry {
        state,
        device: fields.get("device"),
        port: fields.get("port"),
        port_space: fields.get("space"),
        local: fields.get("local"),
        peer: fields.get("peer"),
        qp,
        ..process.clone()
    };
    let mut qps: BTreeMap<Option<u32>, _> = lines("qp\t").map(|qp| (qp.get("qpn"), qp)).collect();
    let with_its_qp = |id: Fields<'_>| {
        let qp = qps.remove(&id.get("qpn")).and_then(|qp| qp.qp());
        entry(&id, id.get("state").unwrap_or_default(), qp)
    };
    let mut entries: Vec<Entry> = lines("id\t").map(with_its_qp).collect();
    entries.extend(qps.values().map(|qp| entry(qp, "QP only".into(), qp.qp())));
    entries
}

impl fmt::Display for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headings = "PID COMMAND STATE DEVICE SPACE LOCAL PEER QP LINK SENT RECEIVED";
        let row = |entry: &Entry| {
            let qp = entry.qp.as_ref();
            let cells = [
                Some(entry.pid.to_string()),
                Some(entry.command.clone()),
                Some(entry.state.clone()),
                entry.device.as_ref().zip(entry.port).map(|(name, port)| format!("{name}:{port}")),
                entry.port_space.clone(),
                entry.local.clone(),
                entry.peer.clone(),
                qp.map(|qp| format!("{:#08x} {} {}", qp.number, qp.r#type, qp.state)),
                qp.and_then(|qp| qp.link.clone()),
                qp.map(|qp| format!("{} ({} B)", qp.sends, qp.sent_bytes)),
                qp.map(|qp| format!("{} ({} B)", qp.receives, qp.received_bytes)),
            ];
            cells.map(|cell| cell.unwrap_or("-".into())).to_vec()
        };
        let mut rows = vec![headings.split(' ').map(String::from).collect()];
        rows.extend(self.0.iter().map(row));
        table(f, 0, &rows)
    }
}
