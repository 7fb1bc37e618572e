//! Which transport crosses hosts. Ranks decide from each other's preferences, and so all decide alike.

use super::ucp;
use crate::settings::Values;
use crate::{Error, Result};

/// A transport between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkKind {
    /// UCX.
    Ucx,
    /// The library's own sockets.
    Tcp,
}

impl NetworkKind {
    /// Its value of `ALLHANDS_NETWORK`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Tcp => "tcp",
        }
    }
}

/// The transport that was chosen.
#[derive(Clone, Debug)]
pub struct NetworkChoice {
    /// Which it is.
    pub kind: NetworkKind,
    /// Why.
    pub reason: String,
}

/// What one rank would choose, and on what grounds. Among ranks, the lowest wins.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, bytemuck::NoUninit, bytemuck::CheckedBitPattern,
)]
#[repr(u8)]
pub(crate) enum Preference {
    NamesUcx,
    NamesTcp,
    ConfiguresUcx,
    DisablesUcx,
    LacksRdma,
    HasRdma,
}

const UCX_PATH: &str = "ALLHANDS_UCX_PATH";

/// The first setting in force that only UCX has.
fn ucx_setting(settings: &Values) -> Option<&'static str> {
    let settings = [
        ("ALLHANDS_TRANSPORTS", settings.transports.is_some()),
        ("UCX_TLS", ucp::user_setting("TLS").is_some()),
        ("ALLHANDS_ZERO_COPY", settings.rendezvous.is_some()),
        ("ALLHANDS_SERVICE_WORKER", settings.service_worker),
        (UCX_PATH, std::env::var_os(UCX_PATH).is_some_and(|path| !path.is_empty() && path != "none")),
    ];
    settings.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}

fn host_can_use_rdma() -> bool {
    ucp::host_has_rdma() && ucp::rdma_obstacle().is_none()
}

impl Preference {
    pub fn of(settings: &Values) -> Self {
        match settings.network {
            Some(kind) => Self::naming(kind),
            None if ucx_setting(settings).is_some() => Self::ConfiguresUcx,
            None if std::env::var_os(UCX_PATH).is_some_and(|path| path == "none") => Self::DisablesUcx,
            None if host_can_use_rdma() => Self::HasRdma,
            None => Self::LacksRdma,
        }
    }

    pub fn naming(kind: NetworkKind) -> Self {
        match kind {
            NetworkKind::Ucx => Self::NamesUcx,
            NetworkKind::Tcp => Self::NamesTcp,
        }
    }

    /// Whether the host with this preference, which is this one, can use RDMA and is not told to use TCP.
    pub(super) fn may_use_rdma(self) -> bool {
        match self {
            Self::HasRdma => true,
            Self::LacksRdma | Self::NamesTcp => false,
            Self::NamesUcx | Self::ConfiguresUcx | Self::DisablesUcx => host_can_use_rdma(),
        }
    }

    /// Reads one from a context's address.
    pub fn decode(code: u8) -> Self {
        bytemuck::checked::try_cast(code).unwrap_or(Self::LacksRdma)
    }

    pub fn kind(self) -> NetworkKind {
        match self {
            Self::NamesUcx | Self::ConfiguresUcx | Self::HasRdma => NetworkKind::Ucx,
            Self::NamesTcp | Self::DisablesUcx | Self::LacksRdma => NetworkKind::Tcp,
        }
    }

    /// The choice of a rank that goes by its own preference.
    pub fn choice(self, settings: &Values) -> NetworkChoice {
        let reason = match self {
            Self::NamesUcx | Self::NamesTcp => "ALLHANDS_NETWORK says so".into(),
            Self::ConfiguresUcx => format!("{} is set", ucx_setting(settings).unwrap_or("a setting of UCX")),
            Self::DisablesUcx => format!("{UCX_PATH} is none"),
            Self::LacksRdma => ucp::rdma_obstacle().unwrap_or("this host has no RDMA device".into()),
            Self::HasRdma => "this host has an RDMA device".into(),
        };
        NetworkChoice { kind: self.kind(), reason }
    }

    /// The choice of all ranks, as rank `own` words it.
    pub fn agree(all: &[Self], own: usize, settings: &Values) -> Result<NetworkChoice> {
        let first = |wanted| all.iter().position(|&it| it == wanted);
        if let (Some(ucx), Some(tcp)) = (first(Self::NamesUcx), first(Self::NamesTcp)) {
            return Err(Self::conflict(ucx, tcp));
        }
        let (rank, &winner) = all.iter().enumerate().min_by_key(|(_, it)| **it).unwrap_or((own, &all[own]));
        let reason = match winner {
            Self::HasRdma => "all hosts have an RDMA device".into(),
            Self::LacksRdma => format!("the host of rank {rank} has no RDMA device that it can use"),
            _ if winner == all[own] => winner.choice(settings).reason,
            _ => format!("the settings of rank {rank} ask for it"),
        };
        Ok(NetworkChoice { kind: winner.kind(), reason })
    }

    /// What rank `own` has to warn of if it is the first that keeps a job with RDMA devices from using them.
    pub fn fallback_warning(all: &[Self], own: usize) -> Option<String> {
        all.iter().enumerate().min_by_key(|(_, it)| **it).filter(|&it| it == (own, &Self::LacksRdma))?;
        let cause = ucp::rdma_obstacle().or_else(|| {
            let other = all.iter().position(|&it| it == Self::HasRdma)?;
            Some(format!(
                "there is no RDMA device, though rank {other} has one (run on hosts that all have one)"
            ))
        })?;
        Some(format!(
            "all ranks use TCP, which is slower than RDMA. On the host of rank {own}, {cause}. \
             ALLHANDS_NETWORK=tcp chooses TCP without this warning"
        ))
    }

    /// Checks that contexts which have each chosen by themselves have chosen alike.
    pub fn check_alike(all: impl Iterator<Item = Self> + Clone) -> Result<()> {
        let first = |kind| all.clone().position(|it| it.kind() == kind);
        first(NetworkKind::Ucx)
            .zip(first(NetworkKind::Tcp))
            .map_or(Ok(()), |(ucx, tcp)| Err(Self::conflict(ucx, tcp)))
    }

    fn conflict(ucx: usize, tcp: usize) -> Error {
        Error::settings(format!(
            "rank {ucx} crosses hosts by UCX and rank {tcp} by TCP; give all ranks the same ALLHANDS_NETWORK"
        ))
    }
}
