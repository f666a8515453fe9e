//! Safe questions to a device, through the same verbs that programs call.

use std::ffi::CStr;
use std::ptr;

use wirecm::backend::PortCaps;
use wirecm::backend::verbs::*;
use wirecm::ibv;
use wirecm::sys::Result;

/// An open context.
#[derive(Clone, Copy)]
pub struct Device(*mut ibv_context);

impl Device {
    /// Every device by its name, each opened or with the reason why not.
    pub fn all() -> Result<Vec<(String, Result<Self>)>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and is freed after its last use.
        unsafe {
            let list = ibv::get_device_list(&mut count)?;
            let devices = &*ptr::slice_from_raw_parts(list, count as usize);
            let open = |&device: &*mut ibv_device| {
                (text(ibv::device_name(device)), ibv::open_device(device).map(Self))
            };
            let all = devices.iter().map(open).collect();
            ibv::free_device_list(list);
            Ok(all)
        }
    }

    /// # Safety
    /// The context is NULL, or stays open while the result is used.
    pub unsafe fn of(context: *mut ibv_context) -> Option<Self> {
        (!context.is_null()).then_some(Self(context))
    }

    pub fn name(self) -> String {
        // SAFETY: an open context keeps its device.
        text(unsafe { ibv::device_name((*self.0).device) })
    }

    pub fn attributes(self) -> Result<ibv_device_attr> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is open.
        unsafe { ibv::query_device(self.0, &mut attr) }.map(|()| attr)
    }

    pub fn port(self, port: u8) -> Result<(ibv_port_attr, PortCaps)> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open.
        unsafe {
            ibv::query_port(self.0, port, &mut attr)?;
            Ok((attr, ibv::port_caps(self.0, port)?))
        }
    }

    pub fn gid(self, port: u8, index: u32) -> Result<ibv_gid_entry> {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open.
        unsafe { ibv::query_gid_ex(self.0, port.into(), index, &mut entry, 0, size) }
            .map(|()| entry)
    }
}

pub fn text(string: &CStr) -> String {
    string.to_string_lossy().into_owned()
}

pub fn protocol(caps: PortCaps) -> &'static str {
    let protocols = [
        (PortCaps::PROT_IB, "InfiniBand"),
        (PortCaps::PROT_ROCE_UDP_ENCAP, "RoCE v2"),
        (PortCaps::PROT_ROCE, "RoCE v1"),
        (PortCaps::PROT_IWARP, "iWARP"),
    ];
    protocols.iter().find(|(bit, _)| caps.contains(*bit)).map_or("other", |&(_, name)| name)
}

pub fn interface_name(index: u32) -> Option<String> {
    let mut name = [0_u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the function asks for.
    let found = unsafe { !libc::if_indextoname(index, name.as_mut_ptr().cast()).is_null() };
    CStr::from_bytes_until_nul(&name).ok().filter(|_| found).map(text)
}
