//! Meets the other ranks under any launcher, twice, and prints what each of them sent.

use std::time::Duration;
use std::{io, thread};

use allhands_oob::{Oob, from_env};

fn main() -> io::Result<()> {
    for _ in 0..2 {
        let mut channel = from_env(Duration::from_secs(5))?;
        channel.start(&[channel.rank() as u8])?;
        let all = loop {
            match channel.poll()? {
                Some(all) => break all,
                None => thread::sleep(Duration::from_millis(1)),
            }
        };
        assert!(all.iter().copied().eq((0..channel.size()).map(|rank| rank as u8)));
        println!("rank {} of {} heard {all:?}", channel.rank(), channel.size());
    }
    Ok(())
}
