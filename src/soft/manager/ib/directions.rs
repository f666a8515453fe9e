//! The process that the last request went to, for a client that sends the next at once.

use std::time::{Duration, Instant};

use crate::backend::Address;
use crate::soft::directory::Node;

/// Too short for that process to have been seen to end. If it only stops listening it refuses the
/// request, and `second_try` finds whoever listens in its place.
const FRESH_FOR: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Directions(Option<(u64, Address, Node, Instant)>);

impl Directions {
    /// The listener for a service id at an IP address, from memory or from `look_up`.
    pub fn find(
        &mut self,
        (service, to): (u64, Option<Address>),
        now: Instant,
        look_up: impl FnOnce() -> Option<Node>,
    ) -> Option<Node> {
        let Some(to @ Address::Ip(_)) = to else { return look_up() };
        self.0 = self
            .0
            .filter(|known| (known.0, known.1) == (service, to) && now < known.3)
            .or_else(|| Some((service, to, look_up()?, now + FRESH_FOR)));
        self.0.map(|known| known.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_answer_to_the_same_question_is_repeated() {
        let (mut directions, start) = (Directions::default(), Instant::now());
        let mut find = |to: &str, after, listed: Option<u32>| {
            let to = Some(Address::Ip(to.parse().unwrap()));
            directions.find((7, to), start + after, || listed.map(Node::new)).map(Node::number)
        };
        assert_eq!(find("192.0.2.2:7", Duration::ZERO, None), None);
        assert_eq!(find("192.0.2.2:7", Duration::ZERO, Some(1)), Some(1));
        assert_eq!(find("192.0.2.2:7", FRESH_FOR / 2, Some(2)), Some(1));
        assert_eq!(find("192.0.2.2:7", FRESH_FOR, Some(2)), Some(2));
        assert_eq!(find("192.0.2.3:7", FRESH_FOR, Some(3)), Some(3));
    }
}
