//! What a port can do. Code asks this, never what kind of device it is on.

bitflags::bitflags! {
    /// The `RDMA_CORE_CAP_*` bits, with Linux's values.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PortCaps: u32 {
        const IB_MAD = 0x1;
        const IB_SMI = 0x2;
        const IB_CM = 0x4;
        const IW_CM = 0x8;
        const IB_SA = 0x10;
        const OPA_MAD = 0x20;
        const AF_IB = 0x1000;
        const ETH_AH = 0x2000;
        const OPA_AH = 0x4000;
        const IB_GRH_REQUIRED = 0x8000;
        const PROT_IB = 0x10_0000;
        const PROT_ROCE = 0x20_0000;
        const PROT_IWARP = 0x40_0000;
        const PROT_ROCE_UDP_ENCAP = 0x80_0000;
        const PROT_RAW_PACKET = 0x100_0000;
        const PROT_USNIC = 0x200_0000;
    }
}

impl PortCaps {
    const IB_CONNECTIONS: Self = Self::IB_MAD.union(Self::IB_CM).union(Self::AF_IB);

    pub const INFINIBAND: Self = Self::IB_CONNECTIONS.union(Self::PROT_IB).union(Self::IB_SA);
    pub const ROCE_V2: Self =
        Self::IB_CONNECTIONS.union(Self::PROT_ROCE_UDP_ENCAP).union(Self::ETH_AH);
    pub const IWARP: Self = Self::PROT_IWARP.union(Self::IW_CM);

    /// Says how the bits contradict each other, if they do.
    pub fn contradiction(self) -> Option<&'static str> {
        let roce = Self::PROT_ROCE | Self::PROT_ROCE_UDP_ENCAP;
        let needs = |bits, others| self.intersects(bits) && !self.intersects(others);
        let protocols = [Self::PROT_IB, roce, Self::PROT_IWARP];
        let rules = [
            (
                protocols.iter().filter(|&&bits| self.intersects(bits)).count() > 1,
                "more than one protocol",
            ),
            (needs(Self::IB_MAD, Self::PROT_IB | roce), "MADs without InfiniBand or RoCE"),
            (
                needs(Self::IB_CM | Self::IB_SA | Self::IB_SMI, Self::IB_MAD),
                "a MAD service without MADs",
            ),
            (
                needs(Self::IB_SA | Self::IB_SMI, Self::PROT_IB),
                "subnet management without InfiniBand",
            ),
            (needs(Self::AF_IB, Self::IB_CM), "AF_IB without the IB CM"),
            (needs(Self::IW_CM, Self::PROT_IWARP), "the iWARP CM without iWARP"),
            (needs(Self::ETH_AH, roce), "Ethernet address handles without RoCE"),
            (needs(roce, Self::ETH_AH), "RoCE without Ethernet address handles"),
        ];
        rules.into_iter().find_map(|(broken, what)| broken.then_some(what))
    }
}

#[cfg(test)]
mod tests {
    use super::PortCaps as Caps;

    #[test]
    fn the_three_kinds_and_a_port_with_no_cm_are_consistent() {
        for caps in [Caps::INFINIBAND, Caps::ROCE_V2, Caps::IWARP, Caps::PROT_RAW_PACKET] {
            assert_eq!(caps.contradiction(), None, "{caps:?}");
        }
    }

    #[test]
    fn contradictions_are_found() {
        for caps in [
            Caps::IWARP | Caps::IB_CM,
            Caps::ROCE_V2 | Caps::IW_CM,
            Caps::ROCE_V2 | Caps::IB_SA,
            Caps::INFINIBAND | Caps::PROT_IWARP,
            Caps::INFINIBAND - Caps::IB_MAD,
        ] {
            assert!(caps.contradiction().is_some(), "{caps:?}");
        }
    }
}
