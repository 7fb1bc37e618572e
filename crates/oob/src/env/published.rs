//! A rendezvous endpoint that rank 0 opens and makes known through the launcher's key-value store.
//!
//! The store carries one *record*, with a fresh token, a port and addresses. The server at that port stays for the life
//! of the process, so later channels do not use the launcher's store, and leave it to an MPI library.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::OnceLock;
use std::time::Duration;

use super::derived::job;
use crate::tcp::{Endpoint, ServedBy, Server, Token};

/// The record's key in the store.
pub const KEY: &str = "allhands.rendezvous";
/// Keeps the record within the 256 bytes that every PMI server takes.
const MAX_ADDRESSES: usize = 5;

/// A launcher's key-value store.
pub trait Store {
    fn size(&self) -> usize;

    /// Whether the launcher says that all ranks are on this host.
    fn is_one_host(&self) -> bool;

    /// Rank 0 passes its record, and all ranks get it.
    fn share(self, record: Option<&str>, timeout: Duration) -> io::Result<String>;
}

struct Published {
    size: usize,
    endpoint: Endpoint,
    _server: Option<Server>,
}

/// Returns the job's size and rendezvous endpoint. Only the first call connects to the store.
pub fn endpoint<S: Store>(
    rank: usize,
    timeout: Duration,
    connect: impl FnOnce() -> io::Result<S>,
) -> io::Result<(usize, Endpoint)> {
    static PUBLISHED: OnceLock<io::Result<Published>> = OnceLock::new();
    match PUBLISHED.get_or_init(|| exchange(connect()?, rank, timeout)) {
        Ok(published) => Ok((published.size, published.endpoint.clone())),
        Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
    }
}

fn exchange(store: impl Store, rank: usize, timeout: Duration) -> io::Result<Published> {
    let size = store.size();
    if rank > 0 {
        let record = store.share(None, timeout)?;
        let garbled =
            || io::Error::other("rank 0 published an unreadable address; use one version on all ranks");
        return Ok(Published { size, endpoint: read_record(&record).ok_or_else(garbled)?, _server: None });
    }
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    let outward = if store.is_one_host() { Vec::new() } else { own_addresses()? };
    let listener = Endpoint::listen(outward.is_empty().then_some(loopback), 0)?;
    let (token, port) = (Token::fresh()?, listener.local_addr()?.port());
    let server = Server::start(vec![listener], token.clone(), job(&token.0))?;
    let ips = if outward.is_empty() { vec![loopback] } else { outward };
    store.share(Some(&write_record(&token, port, &ips)), timeout)?;
    Ok(Published { size, endpoint: endpoint_at(token, port, vec![loopback]), _server: Some(server) })
}

fn write_record(token: &Token, port: u16, ips: &[IpAddr]) -> String {
    let fields = [token.0.clone(), port.to_string()].into_iter().chain(ips.iter().map(IpAddr::to_string));
    fields.collect::<Vec<_>>().join(",")
}

fn read_record(record: &str) -> Option<Endpoint> {
    let mut fields = record.split(',');
    let (token, port) = (Token(fields.next()?.to_owned()), fields.next()?.parse().ok()?);
    let ips: Vec<IpAddr> = fields.map(|ip| ip.parse().ok()).collect::<Option<_>>()?;
    (!ips.is_empty()).then(|| endpoint_at(token, port, ips))
}

fn endpoint_at(token: Token, port: u16, ips: Vec<IpAddr>) -> Endpoint {
    let name = ips.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" or ");
    Endpoint {
        ips,
        job: job(&token.0),
        token,
        served_by: ServedBy::Published,
        ..Endpoint::new(&name, vec![port])
    }
}

/// The addresses at which other hosts may reach this one, IPv4 first. The others try them in turn.
fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs()?;
    let mut ips: Vec<IpAddr> = interfaces.iter().filter(|it| it.is_oper_up()).map(|it| it.ip()).collect();
    ips.retain(|ip| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    ips.sort_by_key(IpAddr::is_ipv6);
    ips.truncate(MAX_ADDRESSES);
    Ok(ips)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_record_survives_the_store(port: u16, ips in prop::collection::vec(any::<IpAddr>(), 1..=MAX_ADDRESSES)) {
            let token = Token::fresh().unwrap();
            let record = write_record(&token, port, &ips);
            prop_assert!(record.len() < 256 && !record.contains([' ', '=', ';', '\n']));
            let endpoint = read_record(&record).unwrap();
            prop_assert_eq!((endpoint.token.0, endpoint.ports, endpoint.ips), (token.0, vec![port], ips));
        }
    }
}
