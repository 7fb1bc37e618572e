//! The names under which the Rust and Python interfaces give a context's counts.

use allhands_core::Statistics;

/// Each count with its name.
pub fn named(own: &Statistics) -> impl Iterator<Item = (&'static str, u64)> + use<> {
    let (ucp, tcp) = (own.ucp.unwrap_or_default(), own.tcp.unwrap_or_default());
    [
        ("shm_messages", own.shm_messages),
        ("single_copies", own.single_copies),
        ("split_reductions", own.split_reductions),
        ("most_early_bytes", own.most_unexpected_bytes as u64),
        ("plans_built", own.plans_built),
        ("cuda_ipc_calls", own.cuda_ipc_calls),
        ("peers", own.peers as u64),
        ("oob_bytes", own.oob_bytes as u64),
        ("ucx_started", own.ucp.is_some().into()),
        ("ucx_messages", own.ucp_messages),
        ("ucx_rendezvous", ucp.rendezvous),
        ("rendezvous_endpoints", ucp.rendezvous_endpoints as u64),
        ("native_accesses", own.native_accesses),
        ("ucx_progress_calls", ucp.progress_calls),
        ("endpoints", ucp.endpoints as u64),
        ("endpoints_by_rank", ucp.by_rank.into()),
        ("service_endpoints", ucp.service_endpoints as u64),
        ("service_messages", ucp.service_messages),
        ("service_progress_calls", ucp.service_progress_calls),
        ("closes_started", ucp.closes_started as u64),
        ("closes_started_before_first_wait", ucp.closes_started_before_first_wait as u64),
        ("closes_forced", ucp.closes_forced as u64),
        ("tcp_started", own.tcp.is_some().into()),
        ("tcp_messages", own.tcp_messages),
        ("tcp_direct_reads", tcp.direct_reads),
        ("tcp_connections", tcp.connections as u64),
        ("tcp_strangers", tcp.strangers),
        ("tcp_closes_started", tcp.closes_started as u64),
        ("tcp_closes_forced", tcp.closes_forced as u64),
    ]
    .into_iter()
}
