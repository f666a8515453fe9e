//! A ring of records from one process to another.
//!
//! A record is one cache line, which holds a small payload itself; a larger one lies in a second
//! ring of bytes, in the same order. The reader watches the stamp of the next record, so a small
//! message costs one cache miss. Each end keeps its own position and only publishes a copy: nothing
//! that the other end writes is used unchecked.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::transmute;

use super::medium::{AtomicU64, BULK_LEN, MAX_PAYLOAD, Medium, SLOTS, fence};
use super::record::{INLINE_LEN, Record};

const LINE: u64 = 64;
/// Far enough for the slot to arrive in time, and for the reader not to be watching it.
const LOOK_AHEAD: u64 = 3;
/// Up to this length, waiting for its cache lines is most of what a payload costs.
const SHORT: usize = 512;
/// The word of a slot at which a small payload begins.
const PAYLOAD_WORD: usize = std::mem::offset_of!(Record, inline) / 8;

/// How much has ever passed through the ring.
#[derive(Clone, Copy, Default)]
struct Position {
    records: u64,
    bytes: u64,
}

impl Position {
    /// What the next record's slot shows once it is written.
    #[inline]
    fn stamp(self) -> u32 {
        (self.records + 1) as u32
    }

    /// Where the next record's bulk payload starts, which never wraps, and the position after it.
    #[inline]
    fn advance(self, len: usize) -> (u64, Self) {
        if len <= INLINE_LEN {
            return (self.bytes, Self { records: self.records + 1, ..self });
        }
        let room = (len as u64).next_multiple_of(LINE);
        let wraps = self.bytes % BULK_LEN + room > BULK_LEN;
        let start = if wraps { self.bytes.next_multiple_of(BULK_LEN) } else { self.bytes };
        (start, Self { records: self.records + 1, bytes: start + room })
    }

    #[inline]
    fn is_within(self, records: u64, bytes: u64, of: Self) -> bool {
        self.records.wrapping_sub(of.records) <= records
            && self.bytes.wrapping_sub(of.bytes) <= bytes
    }
}

/// Whether the other end asked to be woken. The fence pairs with the one in [`fall_asleep`]:
/// either this sees the request, or the sleeper sees what was published before it.
#[inline]
fn must_wake(asleep: &AtomicU64) -> bool {
    fence(SeqCst);
    asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
}

fn fall_asleep(asleep: &AtomicU64) {
    asleep.swap(1, Relaxed);
    fence(SeqCst);
}

pub struct Writer {
    medium: Medium,
    next: Position,
    /// The reader's position when last looked at.
    released: Position,
    announced: u64,
}

impl Writer {
    pub fn new(medium: Medium) -> Self {
        Self { medium, next: Position::default(), released: Position::default(), announced: 0 }
    }

    /// Whether a record with `len` bytes of payload fits.
    #[inline(always)]
    pub fn has_room(&mut self, len: usize) -> bool {
        let after = self.next.advance(len).1;
        after.is_within(SLOTS, BULK_LEN, self.released) || {
            let [records, bytes] =
                self.medium.released().each_ref().map(|count| count.load(Acquire));
            self.released = Position { records, bytes };
            after.is_within(SLOTS, BULK_LEN, self.released)
        }
    }

    pub fn medium(&self) -> &Medium {
        &self.medium
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.next.records
    }

    /// How many records the reader had taken when room was last short.
    pub fn taken(&self) -> u64 {
        self.released.records
    }

    /// Writes a record, for which there must be room. `fill` supplies `record.len` bytes; if it
    /// fails, nothing is written.
    #[inline(always)]
    pub fn write<E>(
        &mut self,
        record: Record,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = record.len as usize;
        let (start, after) = self.next.advance(len);
        // Only these bytes are lent out. A record in memory would be written field by field and
        // read word by word, which stalls the processor.
        let mut inline = record.inline;
        if len > INLINE_LEN {
            self.medium.write_bulk(start, len, fill)?
        } else {
            fill(&mut inline[..len])?
        }
        let (words, slot): ([u64; 8], _) = (
            transmute!(Record { stamp: self.next.stamp(), inline, ..record }),
            self.medium.slot(self.next.records),
        );
        (1..8).for_each(|index| slot[index].store(words[index], Relaxed));
        slot[0].store(words[0], Release);
        self.next = after;
        self.medium.prepare_slot(after.records + LOOK_AHEAD);
        if (INLINE_LEN + 1..=SHORT).contains(&len) {
            // The next payload is likely to be as long.
            (0..len as u64)
                .step_by(LINE as usize)
                .for_each(|at| self.medium.prepare_bulk(after.bytes + at));
        }
        Ok(())
    }

    /// Whether the record at `position` may still be in the reader's hands.
    pub fn still_holds(&self, position: u64) -> bool {
        position >= self.released.records && self.next.records - position <= SLOTS
    }

    /// Where in this process the next record's small payload will lie.
    pub fn next_payload_address(&self) -> u64 {
        std::ptr::from_ref(&self.medium.slot(self.next.records)[PAYLOAD_WORD]).addr() as u64
    }

    /// Zeroes the first word of a record's small payload, before anything that the caller does next.
    pub fn erase_payload(&self, position: u64) {
        self.medium.slot(position)[PAYLOAD_WORD].store(0, Relaxed);
        fence(SeqCst);
    }

    /// Whether the reader must be woken for what has been written since the last call.
    #[inline]
    pub fn announce(&mut self) -> bool {
        std::mem::replace(&mut self.announced, self.next.records) != self.next.records
            && must_wake(self.medium.reader_asleep())
    }

    /// Asks to be woken when there is more room. Look for room once more afterwards.
    pub fn sleep(&self) {
        fall_asleep(self.medium.writer_asleep());
    }
}

/// The writer has broken the format.
#[derive(Debug)]
pub struct Corrupt;

pub struct Reader {
    medium: Medium,
    next: Position,
    released: Position,
}

impl Reader {
    pub fn new(medium: Medium) -> Self {
        Self { medium, next: Position::default(), released: Position::default() }
    }

    pub fn medium(&self) -> &Medium {
        &self.medium
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        let [stamp, _]: [u32; 2] = transmute!(self.medium.slot(self.next.records)[0].load(Acquire));
        stamp != self.next.stamp()
    }

    /// A copy of the next record, which stays in the ring.
    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        let slot = self.medium.slot(self.next.records);
        (!self.is_empty()).then(|| transmute!(slot.each_ref().map(|word| word.load(Relaxed))))
    }

    /// Takes the record that [`Self::peek`] gave, and hands its payload to `consume`.
    ///
    /// A hostile writer can still change the payload, so copy any part of it that is to be trusted.
    #[inline(always)]
    pub fn take<T>(
        &mut self,
        record: &Record,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Corrupt> {
        let len = record.len as usize;
        if len > MAX_PAYLOAD {
            return Err(Corrupt);
        }
        let (start, after) = self.next.advance(len);
        if record.lent > 0 {
            // The records behind a loan can arrive while it is copied.
            (0..2).for_each(|ahead| _ = self.medium.slot(after.records + ahead)[0].load(Relaxed));
        }
        self.next = after;
        Ok(match len {
            ..=INLINE_LEN => consume(&record.inline[..len]),
            _ => self.medium.read_bulk(start, len, consume),
        })
    }

    /// Both steps. `None` if there is no record.
    #[cfg(test)]
    pub fn read<T>(
        &mut self,
        consume: impl FnOnce(&Record, &[u8]) -> Result<T, Corrupt>,
    ) -> Option<Result<T, Corrupt>> {
        let record = self.peek()?;
        Some(self.take(&record, |payload| consume(&record, payload)).flatten())
    }

    /// Gives back the room of what has been read. Returns whether the writer must be woken.
    ///
    /// Small amounts wait for more, since no writer is short of room while the ring is nearly empty.
    #[inline]
    pub fn release(&mut self) -> bool {
        if self.next.is_within(SLOTS / 8, BULK_LEN / 32, self.released) {
            return false;
        }
        self.released = self.next;
        let [records, bytes] = self.medium.released();
        bytes.store(self.next.bytes, Release);
        records.store(self.next.records, Release);
        must_wake(self.medium.writer_asleep())
    }

    /// Asks to be woken by the next record. Look for one once more afterwards.
    pub fn sleep(&self) {
        fall_asleep(self.medium.reader_asleep());
    }

    pub fn stay_awake(&self) {
        let asleep = self.medium.reader_asleep();
        if asleep.load(Relaxed) != 0 {
            asleep.swap(0, Relaxed);
        }
    }
}
