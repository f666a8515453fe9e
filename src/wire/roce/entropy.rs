//! Flow labels and UDP source ports: what lets a fabric spread connections over its paths while
//! each one keeps to a single path. The formulas are Linux's, so both ends of a connection agree.

/// The bits of a flow label.
pub const LABEL_MASK: u32 = 0xF_FFFF;

/// RoCE v2 source ports run from here to 65535.
pub const FIRST_SOURCE_PORT: u16 = 0xC000;

/// The label of a path that the CM resolves between two of its ports.
///
/// `flow_info` is the source's `sin6_flowinfo` in host byte order, or zero for IPv4.
pub fn path_label(flow_info: u32, source_port: u16, destination_port: u16) -> u32 {
    match flow_info & LABEL_MASK {
        0 => (u32::from(source_port) * 31 + u32::from(destination_port)) & LABEL_MASK,
        chosen => chosen,
    }
}

/// The label of a connected QP: its path's, or else one derived from both QP numbers.
pub fn connection_label(path_label: u32, local_qpn: u32, remote_qpn: u32) -> u32 {
    if path_label != 0 {
        return path_label;
    }
    let mut folded = u64::from(local_qpn) * u64::from(remote_qpn);
    folded ^= folded >> 20;
    folded ^= folded >> 40;
    folded as u32 & LABEL_MASK
}

/// The UDP source port of every packet with this label.
pub fn source_port(label: u32) -> u16 {
    let (low, high) = (label & 0x3FFF, (label & LABEL_MASK) >> 14);
    (low ^ high) as u16 | FIRST_SOURCE_PORT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_takes_the_programs_label_or_else_one_from_its_ports() {
        assert_eq!(path_label(0x0AB1_2345, 1, 2), 0x1_2345);
        assert_eq!(path_label(0, 40_000, 7174), 0x3_07C6);
        assert_eq!(path_label(0x0AB0_0000, 1, 2), 33);
    }

    #[test]
    fn a_connection_without_a_label_gets_the_same_one_at_both_ends() {
        assert_eq!(connection_label(7, 17, 18), 7);
        assert_eq!(connection_label(0, 17, 18), 306);
        assert_eq!(connection_label(0, 0x10_0000, 0x30_0001), 0x2);
        assert_eq!(
            connection_label(0, 0xAB_CDEF, 0x12_3456),
            connection_label(0, 0x12_3456, 0xAB_CDEF)
        );
    }

    #[test]
    fn source_ports_fold_the_label_into_the_top_quarter() {
        assert_eq!(source_port(0), 0xC000);
        assert_eq!(source_port(0x3_07C6), 0xC7CA);
        assert_eq!(source_port(LABEL_MASK), 0xFFC0);
    }
}
