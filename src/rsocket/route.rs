//! The address handle through which a datagram socket reaches a peer's QP.

use std::sync::Arc;

use super::id::Id;
use crate::backend::PortCaps;
use crate::backend::cma::RDMA_UDP_QKEY;
use crate::backend::verbs::*;
use crate::cm::Device;
use crate::ibv;
use crate::sys::{Errno, Result};
use crate::wire::Gid;

/// The way to a UD QP.
pub struct Route {
    ah: *mut ibv_ah,
    qp_num: u32,
    mtu: usize,
    _owner_of_the_pd: Arc<Device>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Route {}
// SAFETY: nothing changes it.
unsafe impl Sync for Route {}

impl Route {
    /// Follows the path that `id` has resolved.
    pub fn new(id: &Id, qp_num: u32) -> Result<Self> {
        let (device, path) =
            id.device()?.zip(id.paths()?.into_iter().next()).ok_or(Errno::HOSTUNREACH)?;
        let (context, port_num) = (device.context(), id.inspect(|id| id.port_num)?);
        let mut port = ibv_port_attr::default();
        // SAFETY: the device is open.
        unsafe { ibv::query_port(context, port_num, &mut port) }?;
        let mut attr = ibv_ah_attr {
            dlid: u16::from_be(path.dlid),
            sl: path.sl,
            src_path_bits: u16::from_be(path.slid) as u8 & !(u8::MAX << port.lmc.min(7)),
            static_rate: path.rate,
            port_num,
            ..Default::default()
        };
        if path.hop_limit > 1 || id.caps()?.contains(PortCaps::ETH_AH) {
            attr.is_global = 1;
            attr.grh = ibv_global_route {
                dgid: path.dgid,
                flow_label: u32::from_be(path.flow_label),
                sgid_index: gid_index(&device, (port_num, &port), path.sgid.into())?,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            };
        }
        // SAFETY: the device keeps its PD.
        let ah = unsafe { ibv::create_ah(device.default_pd()?, &mut attr) }?;
        let mtu = mtu_bytes(u32::from(path.mtu).min(port.active_mtu)) as usize;
        Ok(Self { ah, qp_num, mtu, _owner_of_the_pd: device })
    }

    /// What a work request needs to follow it, for as long as it lives.
    pub fn destination(&self) -> ibv_send_ud {
        ibv_send_ud { ah: self.ah, remote_qpn: self.qp_num, remote_qkey: RDMA_UDP_QKEY }
    }

    pub fn mtu(&self) -> usize {
        self.mtu
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        let _ = unsafe { ibv::destroy_ah(self.ah) };
    }
}

/// Where a port has the GID, for RoCE v2 if it has it for v1 too.
fn gid_index(device: &Device, (number, port): (u8, &ibv_port_attr), gid: Gid) -> Result<u8> {
    let entries = (0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(|index| {
        // SAFETY: the device is open.
        let entry = unsafe { ibv::gid_entry(device.context(), number, index.into()) }.ok()?;
        (Gid::from(entry.gid) == gid).then_some((entry.gid_type != IBV_GID_TYPE_ROCE_V2, index))
    });
    entries.min().map(|(_, index)| index).ok_or(Errno::ADDRNOTAVAIL)
}
