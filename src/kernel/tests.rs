//! Kernels unlike the guest's, played by functions in place of `write`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::ptr;

use super::*;
use crate::backend::{Attachment, PackedPath, Param, event};

const ID: Id = Id { channel: 3, handle: 5 };

fn op(frame: &[u8]) -> u32 {
    Header::read_from_prefix(frame).unwrap().0.op
}

/// Writes the reply to a command that begins with the address of one.
fn answer(frame: &[u8], reply: &[u8]) -> Result<usize> {
    let (header, command) = Header::read_from_prefix(frame).unwrap();
    assert_eq!(command.len(), header.command_len.into());
    assert!(reply.len() <= header.reply_len.into());
    let address = u64::read_from_prefix(command).unwrap().0 as usize;
    // SAFETY: the command says that there is this much room there.
    unsafe {
        ptr::with_exposed_provenance_mut::<u8>(address).copy_from(reply.as_ptr(), reply.len())
    };
    Ok(frame.len())
}

fn addresses(guid: u64, device_index: u32, port_num: u8) -> replies::Addresses {
    replies::Addresses { guid, device_index, port_num, ..FromZeros::new_zeroed() }
}

fn attachment(write: fn(RawFd, &[u8]) -> Result<usize>) -> Option<Attachment> {
    Kernel { write }.query(ID, Parts::ADDRESSES).unwrap().attachment
}

#[test]
fn layouts_have_the_sizes_of_the_kernels_header() {
    use {commands::*, replies::*};
    assert_eq!([size_of::<CreateId>(), size_of::<BindIp>(), size_of::<Bind>()], [24, 40, 136]);
    assert_eq!([size_of::<ResolveIp>(), size_of::<ResolveAddr>()], [64, 272]);
    assert_eq!([size_of::<Connect>(), size_of::<Accept>(), size_of::<Reject>()], [288, 296, 264]);
    assert_eq!([size_of::<JoinIp>(), size_of::<Join>(), size_of::<SetOption>()], [48, 152, 24]);
    assert_eq!([size_of::<ResolveService>(), size_of::<WriteEvent>()], [88, 320]);
    assert_eq!([size_of::<replies::Event>(), size_of::<Addresses>()], [336, 280]);
    assert_eq!([size_of::<PackedPath>(), size_of::<IpRoute>()], [72, 208]);
    assert_eq!(size_of::<ServiceRecord>(), 176);
}

#[test]
fn a_device_whose_guid_is_zero_is_still_a_device() {
    let found = attachment(|_, frame| answer(frame, addresses(0, 0, 1).as_bytes()));
    assert_eq!(found, Some(Attachment { guid: 0, device_index: Some(0), port_num: 1 }));
    assert_eq!(attachment(|_, frame| answer(frame, addresses(0, 0, 0).as_bytes())), None);
}

#[test]
fn a_shorter_reply_leaves_the_device_index_unknown() {
    let found = attachment(|_, frame| answer(frame, &addresses(9, 0, 2).as_bytes()[..272]));
    assert_eq!(found, Some(Attachment { guid: 9, device_index: None, port_num: 2 }));
}

#[test]
fn a_kernel_without_af_ib_serves_ip_addresses() {
    let kernel = Kernel {
        write: |_, frame| match op(frame) {
            op if op >= Op::Query as u32 => Err(Errno::INVAL),
            op if op == Op::QueryRoute as u32 => {
                let mut route = replies::IpRoute { count: 1, ..FromZeros::new_zeroed() };
                route.paths[0].hop_limit = 64;
                answer(frame, &route.as_bytes()[..200])
            }
            _ => Ok(frame.len()),
        },
    };
    let ip = Address::Ip("[2001:db8::1]:1".parse().unwrap());
    assert_eq!(kernel.bind(ID, &ip), Ok(()));
    assert_eq!(kernel.resolve_addr(ID, Some(&ip), &ip, 1), Ok(()));
    assert!(kernel.join(ID, 1, &ip, false).is_ok());
    assert_eq!(kernel.query(ID, Parts::all()).unwrap().paths[0].hop_limit, 64);
    assert_eq!(kernel.bind(ID, &Address::Ib(IbAddress::default())), Err(Errno::INVAL));
    assert_eq!(kernel.join(ID, 1, &ip, true), Err(Errno::INVAL));
}

#[test]
fn a_kernel_without_ece_finds_the_rest_of_a_connect_in_place() {
    let kernel = Kernel {
        write: |_, frame| {
            let known = &frame[size_of::<Header>()..][..280];
            assert_eq!((&known[8..10], known[264], known[271]), (&b"hi"[..], 2, 1));
            assert_eq!(known[272..276], 5u32.to_ne_bytes());
            Ok(frame.len())
        },
    };
    let param = ConnParam { private_data: b"hi".into(), ..ConnParam::default() };
    assert_eq!(kernel.connect(ID, &param, Ece { vendor_id: 1, options: 2 }), Ok(()));
}

#[test]
fn a_short_write_is_an_error() {
    assert_eq!(Kernel { write: |_, frame| Ok(frame.len() - 1) }.disconnect(ID), Err(Errno::NODATA));
}

#[test]
fn a_datagram_listeners_request_makes_a_datagram_id() {
    let blank = replies::Event { id: 6, kind: event::CONNECT_REQUEST, ..FromZeros::new_zeroed() };
    let request = event_of(&replies::Event { uid: DATAGRAM | 4, ..blank });
    assert_eq!((request.uid, request.handle), (4, DATAGRAM | 6));
    assert!(matches!(request.param, Param::Ud(_)));
    assert!(matches!(event_of(&replies::Event { uid: 4, ..blank }).param, Param::Conn(_)));
}

#[test]
fn service_records_become_addresses() {
    let kernel = Kernel {
        write: |_, frame| {
            let record =
                replies::ServiceRecord { service_id: 7u64.to_be(), ..FromZeros::new_zeroed() };
            answer(frame, &[[2u32, 0].as_bytes(), [record; 2].as_bytes()].concat())
        },
    };
    let found = kernel.query_services(ID).unwrap();
    assert_eq!(found.iter().map(|address| address.service_id).collect::<Vec<_>>(), [7, 7]);
}

/// A file system with no node yet. `/dev/null` stands in for one.
struct Root(PathBuf);

impl Root {
    fn new(test: &str) -> Self {
        let root = std::env::temp_dir().join(format!("wirecm-{test}-{}", std::process::id()));
        for directory in ["dev/infiniband", "dev/char"] {
            fs::create_dir_all(root.join(directory)).unwrap();
        }
        Self(root)
    }

    fn add_node(&self, path: &str) -> bool {
        symlink("/dev/null", self.0.join(path)).is_ok()
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

#[test]
fn netlink_is_needed_only_to_load_the_module() {
    let root = Root::new("netlink");
    assert_eq!(node::open_under(&root.0, || false).err(), Some(Errno::NOENT));
    assert!(node::open_under(&root.0, || root.add_node("dev/infiniband/rdma_cm")).is_ok());
    assert!(node::open_under(&root.0, || panic!("netlink was asked")).is_ok());
}

#[test]
fn a_renamed_node_is_found_by_its_number() {
    let root = Root::new("renamed");
    fs::create_dir_all(root.0.join("sys/class/misc/rdma_cm")).unwrap();
    fs::write(root.0.join("sys/class/misc/rdma_cm/dev"), "10:58\n").unwrap();
    root.add_node("dev/char/10:58");
    assert!(node::open_under(&root.0, || false).is_ok());
}

#[test]
fn an_ordinary_file_is_not_taken_for_the_node() {
    let root = Root::new("ordinary");
    fs::write(root.0.join("dev/infiniband/rdma_cm"), "").unwrap();
    assert_eq!(node::open_under(&root.0, || false).err(), Some(Errno::NODEV));
}
