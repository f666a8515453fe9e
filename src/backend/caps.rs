//! What a port can do. Code asks this, never what kind of device it is on.

use super::cma::*;

bitflags::bitflags! {
    /// The `RDMA_CORE_CAP_*` bits, with Linux's values.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PortCaps: u32 {
        const IB_MAD = RDMA_CORE_CAP_IB_MAD;
        const IB_SMI = RDMA_CORE_CAP_IB_SMI;
        const IB_CM = RDMA_CORE_CAP_IB_CM;
        const IW_CM = RDMA_CORE_CAP_IW_CM;
        const IB_SA = RDMA_CORE_CAP_IB_SA;
        const OPA_MAD = RDMA_CORE_CAP_OPA_MAD;
        const AF_IB = RDMA_CORE_CAP_AF_IB;
        const ETH_AH = RDMA_CORE_CAP_ETH_AH;
        const OPA_AH = RDMA_CORE_CAP_OPA_AH;
        const IB_GRH_REQUIRED = RDMA_CORE_CAP_IB_GRH_REQUIRED;
        const PROT_IB = RDMA_CORE_CAP_PROT_IB;
        const PROT_ROCE = RDMA_CORE_CAP_PROT_ROCE;
        const PROT_IWARP = RDMA_CORE_CAP_PROT_IWARP;
        const PROT_ROCE_UDP_ENCAP = RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP;
        const PROT_RAW_PACKET = RDMA_CORE_CAP_PROT_RAW_PACKET;
        const PROT_USNIC = RDMA_CORE_CAP_PROT_USNIC;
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
