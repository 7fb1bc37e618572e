//! Messages over a non-blocking connection.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::process;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;

use super::wire::{Message, Reader};

/// An encoded message, shared by all connections that send it.
pub type Frame = Arc<Vec<u8>>;

pub struct Link {
    pub stream: TcpStream,
    reader: Reader,
    send_queue: VecDeque<Frame>,
    /// How much of the first frame in the send queue is sent.
    sent: usize,
    owner: u32,
}

impl Link {
    pub fn new(stream: TcpStream) -> io::Result<Link> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        // A connection may idle for days. Probes keep firewalls from forgetting it, and find a host that has
        // vanished within two minutes. The kernel answers them, so a slow or stopped rank is safe.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(60))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(10))?;
        sockopt::set_tcp_keepcnt(&stream, 6)?;
        Ok(Link {
            stream,
            reader: Reader::default(),
            send_queue: VecDeque::new(),
            sent: 0,
            owner: process::id(),
        })
    }

    pub fn queue(&mut self, message: &Message) {
        self.queue_frame(Arc::new(message.to_frame()));
    }

    pub fn queue_frame(&mut self, frame: Frame) {
        self.send_queue.push_back(frame);
    }

    /// How many messages wait to be sent.
    pub fn backlog(&self) -> usize {
        self.send_queue.len()
    }

    pub fn is_flushed(&self) -> bool {
        self.send_queue.is_empty()
    }

    /// Sends what the kernel will take. A broken connection is left for `receive` to report, after the
    /// messages that arrived before the break.
    pub fn flush(&mut self) {
        while let Some(frame) = self.send_queue.front() {
            match self.stream.write(&frame[self.sent..]) {
                Ok(written) if self.sent + written < frame.len() => self.sent += written,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(_) | Err(_) => {
                    self.send_queue.pop_front();
                    self.sent = 0;
                }
            }
        }
    }

    pub fn receive(&mut self, limit: usize) -> io::Result<Option<Message>> {
        self.reader.next(&mut self.stream, limit)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A forked child shares the socket. It must neither keep the connection open nor end it.
        if process::id() == self.owner {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }
}
