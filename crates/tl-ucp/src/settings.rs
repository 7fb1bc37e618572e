//! The UCX settings that our speed and our failure handling depend on. They go to our UCP contexts alone, never
//! into the environment. The user's own value, from a `UCX_*` variable or a `ucx.conf`, wins over each.

use std::ffi::CString;
use std::fs;
use std::time::Duration;

use allhands_ucx_sys::{UCS_OK, Ucx, user_setting};

use crate::receive_handler::AmHeader;
use crate::selection::Selection;
use crate::{Config, rdma};

/// The largest payload of a message.
const PAYLOAD: usize = 256 << 10;
/// Room in a TCP segment for UCX's header and ours. With not a byte to spare, each read of a stream of full
/// messages ends where a message does, and so uses only the first half of UCX's receive buffer.
const FRAMING: usize = 8 + AmHeader::SIZE;
const SMALLEST_PAYLOAD: usize = 8 << 10;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// Settings that break a guarantee unless they have a value listed here, and the consequence.
const GUARANTEES: [(&str, &[&str], &str); 8] = [
    ("ZCOPY_THRESH", &["inf"], "UCX's zero-copy over TCP can crash a rank whose peer dies"),
    ("TCP_CONN_NB", &["y", "yes", "on", "1"], "connecting to an unreachable host blocks"),
    ("TCP_USER_TIMEOUT", &["auto"], "a peer that is only stopped or slow can be taken for dead"),
    ("RESOLVE_REMOTE_EP_ID", &["off"], "UCX 1.13 can abort a rank whose peer dies while they connect"),
    ("RNDV_THRESH", &["inf"], "larger messages are copied once more"),
    ("RNDV_SCHEME", &[RDMA_READ], "large messages over RDMA may be copied, or land after a cancel"),
    ("MM_ERROR_HANDLING", &["n", "no", "off", "0"], "a killed rank can block UCX's shared-memory queues"),
    ("KEEPALIVE_INTERVAL", &[KEEPALIVE], "a cancelled rendezvous is noticed only at that interval"),
];
const KEEPALIVE: &str = "250ms";
/// The rendezvous protocol in which the receiver reads from the sender's buffer.
const RDMA_READ: &str = "get_zcopy";
/// The two names of a setting that is always 1. With more rails, a short message can overtake a long one.
const EAGER_RAILS: [&str; 2] = ["MAX_EAGER_RAILS", "MAX_EAGER_LANES"];

/// The settings of one transport.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The sizes of UCX's TCP segments. UCX does not negotiate them, and a mismatch crashes the receiver.
    pub(crate) segments: [usize; 2],
    /// In whole seconds, as the kernel counts.
    pub(crate) peer_timeout: u64,
    /// The ranks in the job and on this machine, as far as they are known.
    ranks: [Option<usize>; 2],
}

impl Settings {
    pub(crate) fn new(ucx: &Ucx, config: &Config) -> Self {
        let receive = user_size(ucx, "TCP_RX_SEG_SIZE");
        let ours = PAYLOAD + FRAMING;
        let send = user_size(ucx, "TCP_TX_SEG_SIZE").unwrap_or(receive.map_or(ours, |size| size.min(ours)));
        let timeout = if config.peer_timeout.is_zero() { DEFAULT_PEER_TIMEOUT } else { config.peer_timeout };
        Self {
            segments: [send, receive.unwrap_or(send)],
            peer_timeout: timeout.as_secs().clamp(3, 30_000),
            ranks: [config.ranks, config.ranks_on_machine],
        }
    }

    /// A whole number of cache lines, so that the pieces of a vector split no element.
    pub(crate) fn max_payload(&self) -> usize {
        (self.segments[0].saturating_sub(FRAMING) / 64 * 64).max(SMALLEST_PAYLOAD)
    }

    /// The keys and values for a context that carries traffic.
    pub(crate) fn for_traffic(&self, selection: &Selection) -> Vec<(&'static str, String)> {
        let mut keys = self.common(selection);
        keys.extend(unless_set_by_user([
            // This is how a rank learns of a rendezvous that was cancelled.
            ("KEEPALIVE_INTERVAL", KEEPALIVE.into()),
            // Each send says which protocol it wants. Any threshold would also cap the path that hands a
            // payload straight to the socket.
            ("RNDV_THRESH", "inf".into()),
            // UCX's zero-copy over TCP crashes a rank whose peer dies. This keeps messages off it, and leaves
            // rendezvous over RDMA alone. `TCP_MAX_IOV=0` would also disable the path above.
            ("ZCOPY_THRESH", "inf".into()),
        ]));
        keys.push((EAGER_RAILS[0], "1".into()));
        if host_has_rdma() {
            keys.extend(self.for_rdma());
        }
        keys
    }

    fn for_rdma(&self) -> Vec<(&'static str, String)> {
        // By these UCX moves from RC, which has a queue pair for each peer, to DC or UD.
        let [ranks, on_machine] = self.ranks.map(|count| count.map_or("auto".into(), |it| it.to_string()));
        let mut keys = unless_set_by_user([
            ("NUM_EPS", ranks),
            ("NUM_PPN", on_machine),
            // UCX would otherwise copy the messages for which its model finds that faster.
            ("RNDV_SCHEME", RDMA_READ.into()),
        ]);
        // No message reaches 1 TiB. With `inf`, UCX would take it that there is no rendezvous, and accept lanes on which
        // a cancel cannot revoke the receiver's key.
        let threshold = user("RNDV_THRESH").filter(|value| !value.eq_ignore_ascii_case("inf"));
        keys.push(("RNDV_THRESH", threshold.unwrap_or("1t".into())));
        // If a sender cannot register its buffer, the receiver asks it for the data. These protocols would try to
        // register it again, and fail. Without them UCX copies it.
        if Self::reads_rendezvous() {
            keys.extend(unless_set_by_user([("PROTOS", "^rndv/put/zcopy,rndv/am/zcopy".into())]));
        }
        keys
    }

    /// Whether a rendezvous is an RDMA read on the lanes that can do one.
    pub(crate) fn reads_rendezvous() -> bool {
        user("RNDV_SCHEME").is_none_or(|scheme| scheme.eq_ignore_ascii_case(RDMA_READ))
    }

    /// The keys and values for the context of the keepalive worker, whose connections must stay idle.
    pub(crate) fn for_keepalive(&self, selection: &Selection) -> Vec<(&'static str, String)> {
        let mut keys = self.common(&Selection::new(Some("tcp".into()), selection.devices.clone()));
        keys.extend([("RESOLVE_REMOTE_EP_ID", "off".into()), ("KEEPALIVE_INTERVAL", "inf".into())]);
        keys
    }

    fn common(&self, selection: &Selection) -> Vec<(&'static str, String)> {
        let interval = (self.peer_timeout / 6).max(1);
        let probes = (self.peer_timeout / interval - 1).min(5);
        let mut keys = unless_set_by_user([
            // UCX's shared memory does not work in peer-error mode, but would still claim segments.
            ("TLS", "^sm".into()),
            ("TCP_TX_SEG_SIZE", self.segments[0].to_string()),
            ("TCP_RX_SEG_SIZE", self.segments[1].to_string()),
            ("TCP_PUT_ENABLE", "n".into()),
            ("TCP_CONN_NB", "y".into()),
            // n retransmissions of a SYN take 2^(n+1) - 1 seconds.
            ("TCP_SYN_CNT", ((self.peer_timeout + 1).ilog2() - 1).min(6).to_string()),
            // This is the default, but UCX 1.13 overwrites it with zero when it stores the previous key.
            ("TCP_TX_MAX_BUFS", "-1".into()),
            ("TCP_KEEPIDLE", format!("{}s", self.peer_timeout - probes * interval)),
            ("TCP_KEEPINTVL", format!("{interval}s")),
            ("TCP_KEEPCNT", probes.to_string()),
        ]);
        if !host_has_rdma() {
            // The registration cache has every `munmap` of the process call into UCX. TCP has no use for it.
            keys.extend(unless_set_by_user([("RCACHE_ENABLE", "n".into())]));
        } else {
            keys.extend(rdma::timeouts(self.peer_timeout));
        }
        keys.extend(selection.transports.clone().map(|list| ("TLS", list)));
        keys.extend(
            selection.devices.clone().or_else(|| user("NET_DEVICES")).map(|list| ("NET_DEVICES", list)),
        );
        keys
    }

    /// One line for each of the user's settings that breaks a guarantee.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let warn = |name: &str, loss: &str| {
            let set = user_setting(name)?;
            Some(format!("UCX_{name}={} is set{}: {loss}; unset it", set.value, set.origin()))
        };
        let broken_guarantees = GUARANTEES.iter().filter(|(name, harmless, _)| {
            user(name).is_some_and(|value| !harmless.contains(&value.to_lowercase().as_str()))
        });
        let timers = ["TCP_SYN_CNT", "TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"];
        let more_rails = EAGER_RAILS.iter().filter(|name| user(name).is_some_and(|value| value != "1"));
        broken_guarantees
            .filter_map(|(name, _, loss)| warn(name, loss))
            .chain(more_rails.filter_map(|name| warn(name, "it would reorder messages, and so is ignored")))
            .chain(timers.iter().filter_map(|name| warn(name, "it overrides the time-out for silent hosts")))
            .chain(
                rdma::UD_TIMEOUTS
                    .iter()
                    .filter_map(|name| warn(name, "a stopped rank can be taken for dead")),
            )
            .collect()
    }
}

/// Replaces each default with the user's value, if there is one. UCX is given that value too, so that it is in
/// effect even if this build of UCX does not read the file that it came from.
fn unless_set_by_user<const N: usize>(keys: [(&'static str, String); N]) -> Vec<(&'static str, String)> {
    keys.into_iter().map(|(name, default)| (name, user(name).unwrap_or(default))).collect()
}

/// The user's value of `UCX_<name>`, from the environment or a `ucx.conf`.
pub(crate) fn user(name: &str) -> Option<String> {
    user_setting(name).map(|setting| setting.value)
}

/// A value that does not parse is left for UCX to refuse.
fn user_size(ucx: &Ucx, name: &str) -> Option<usize> {
    let text = CString::new(user(name)?).ok()?;
    let mut size = 0_usize;
    // SAFETY: it reads a C string and writes one `size_t`.
    let status = unsafe { ucx.ucs_str_to_memunits(text.as_ptr(), (&raw mut size).cast()) };
    (status == UCS_OK).then_some(size)
}

/// Whether the kernel knows of an RDMA device.
pub fn host_has_rdma() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}
