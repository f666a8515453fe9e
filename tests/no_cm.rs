//! A port whose capabilities name no connection manager. No setting makes one.

use std::net::SocketAddr;

use wirecm::backend::verbs::{IBV_QPS_INIT, IBV_QPT_RC};
use wirecm::backend::{Address, Backend, PortCaps, PortSpace, event};
use wirecm::soft::backend::Soft;
use wirecm::soft::progress;
use wirecm::sys::{Errno, boundary};

#[test]
fn a_port_with_no_cm_gives_enosys() {
    // SAFETY: this is the program's only test, so no other thread reads the environment.
    unsafe { std::env::set_var("WIRECM_DEVICES", "roce:absent0") };
    progress::with(|engine| {
        engine.base.ports.add_device([(PortCaps::PROT_RAW_PACKET, None)]);
        Ok(())
    })
    .unwrap();

    let channel = Soft.create_channel().unwrap();
    let id = Soft.create_id(channel, 1, PortSpace::Tcp, IBV_QPT_RC).unwrap();
    let loopback = Address::Ip(SocketAddr::from(([127, 0, 0, 1], 7471)));
    Soft.resolve_addr(id, None, &loopback, 1000).unwrap();
    let kind = boundary::blocking(async { Ok(Soft.next_event(channel).await?.kind) });
    assert_eq!(kind, Ok(event::ADDR_RESOLVED));

    assert_eq!(Soft.resolve_route(id, 1000), Err(Errno::NOSYS));
    assert_eq!(Soft.qp_attr(id, IBV_QPS_INIT).err(), Some(Errno::NOSYS));
    assert_eq!(Soft.reject(id, &[], 0), Err(Errno::NOSYS));
    assert_eq!(Soft.disconnect(id), Err(Errno::INVAL));
}
