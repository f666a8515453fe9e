//! The ring and its wake-up protocol, under every interleaving and reordering that loom can make.
//!
//! This is the library's own `ring.rs`, on a model of the shared memory that is small enough to fill.

mod medium;
#[path = "../../src/soft/link/shm/ring.rs"]
mod ring;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::sync::{Arc, Notify};
use wirecm::soft::link::shm::record;

use self::medium::{AtomicU64, MAX_PAYLOAD, Medium, SLOTS, fence};
use self::record::Record;
use self::ring::{Reader, Writer};

/// Sends one record of each length. Each end sleeps whenever it can go no further, so loom reports a
/// lost wake-up as a deadlock, and a slot or payload used too early as wrong data or a data race.
fn transfer(lengths: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let medium = Medium::default();
        let (mut writer, mut reader) = (Writer::new(medium.clone()), Reader::new(medium));
        let bells = Arc::new([Notify::new(), Notify::new()]);
        let far_bells = Arc::clone(&bells);

        let sender = loom::thread::spawn(move || {
            let [readers, writers] = &*far_bells;
            for (number, &len) in (1..).zip(lengths) {
                while !writer.has_room(len) {
                    writer.sleep();
                    if !writer.has_room(len) {
                        writers.wait();
                    }
                }
                let record = Record { sequence: number, len: len as u32, ..Record::default() };
                let fill = |payload: &mut [u8]| {
                    payload.fill(number as u8);
                    Ok::<_, ()>(())
                };
                writer.write(record, fill).unwrap();
                if writer.announce() {
                    readers.notify();
                }
            }
            assert!(writer.written() - writer.taken() <= SLOTS);
        });

        let [readers, writers] = &*bells;
        for (number, &len) in (1..).zip(lengths) {
            while reader.is_empty() {
                reader.sleep();
                if reader.is_empty() {
                    readers.wait();
                }
                reader.stay_awake();
            }
            let got = reader.read(|record, payload| Ok((record.sequence, payload.to_vec())));
            assert_eq!(got.unwrap().unwrap(), (number, vec![number as u8; len]));
            if reader.release() {
                writers.notify();
            }
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_sleeping_reader_is_woken() {
    transfer(&[8]);
}

#[test]
fn a_writer_out_of_slots_is_woken_and_overwrites_nothing() {
    transfer(&[1, 2]);
}

#[test]
fn bulk_bytes_are_reused_only_once_released() {
    transfer(&[MAX_PAYLOAD, MAX_PAYLOAD]);
}

/// The borrower copies the lent memory and then the seal, as one system call does.
#[test]
fn a_borrower_that_sees_reused_memory_sees_the_loan_recalled() {
    loom::model(|| {
        let (mut writer, lent) = (Writer::new(Medium::default()), Arc::new(AtomicU64::new(1)));
        let reader = Reader::new(writer.medium().clone());
        let seal = writer.next_payload_address();
        let fill = |payload: &mut [u8]| {
            payload.fill(7);
            Ok::<_, ()>(())
        };
        writer.write(Record { len: 8, ..Record::default() }, fill).unwrap();
        let reused = Arc::clone(&lent);
        let lender = loom::thread::spawn(move || {
            assert!(writer.still_holds(0));
            writer.erase_payload(0);
            reused.store(2, Relaxed);
        });
        let copied = lent.load(Relaxed);
        fence(SeqCst);
        let mut words = reader.medium().slot(0).iter();
        let seal = words.find(|&word| std::ptr::from_ref(word).addr() as u64 == seal).unwrap();
        assert!(copied == 1 || seal.load(Relaxed) == 0);
        lender.join().unwrap();
    });
}
