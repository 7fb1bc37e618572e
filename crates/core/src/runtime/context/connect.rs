//! The client's side of a listener. [`super::listener`] describes the messages.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Instant;

use allhands_oob::listener::{Connection, Dial};

use super::Context;
use super::listener::{CONNECT, socket_error};
use crate::teams::Group;
use crate::{Error, Result, Team};

/// The state of one `connect` or `join`, under the bootstrap deadline.
pub(super) struct Client<'a> {
    context: &'a Context,
    listener: &'a str,
    token: &'a str,
    /// Names the call in errors.
    pub subject: String,
    /// This context's address.
    pub address: Arc<[u8]>,
    began: Instant,
}

impl<'a> Client<'a> {
    pub fn new(context: &'a Context, verb: &str, listener: &'a str, token: &'a str) -> Result<Self> {
        let subject = format!("{verb} {listener:?}");
        let address = context.full_address(&subject)?;
        Ok(Self { context, listener, token, subject, address, began: Instant::now() })
    }

    /// Connects, proves the token, and sends the request with this context's address.
    pub async fn request(&self, request: u8, retries: bool) -> Result<Connection> {
        let left = self.context.settings().bootstrap_timeout().saturating_sub(self.began.elapsed());
        let failed = |cause: std::io::Error| match cause.kind() {
            ErrorKind::PermissionDenied => Error::settings(format!("{} failed: {cause}", self.subject)),
            _ => socket_error(&self.subject, &cause),
        };
        let mut dial = Dial::new(self.listener, self.token, left, retries).map_err(failed)?;
        let look = || self.check_open().and_then(|()| dial.poll().map_err(failed));
        let mut connection = self.context.shared().repeat(look).await?;
        connection.send([&[request][..], &self.address].concat());
        Ok(connection)
    }

    /// The listener's next message, or `None` if it has hung up.
    pub async fn answer(&self, connection: &mut Connection) -> Result<Option<Vec<u8>>> {
        self.wait(|| match connection.poll() {
            Ok(message) => Ok(message.map(Some)),
            Err(reason) if reason.kind() == ErrorKind::PermissionDenied => {
                Err(Error::bootstrap(format!("{} was refused by the listener: {reason}", self.subject)))
            }
            Err(_) => Ok(Some(None)),
        })
        .await
    }

    /// Repeats `look` until it finds something, or [`check`](Self::check) fails.
    pub async fn wait<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.context
            .shared()
            .repeat(|| look()?.map_or_else(|| self.check().map(|()| None), |it| Ok(Some(it))))
            .await
    }

    /// Fails once the deadline has passed or the context closes.
    pub fn check(&self) -> Result<()> {
        let limit = self.context.settings().bootstrap_timeout();
        if self.began.elapsed() > limit {
            return Err(Error::bootstrap(format!(
                "{} failed: this context was not admitted within {limit:?}. Raise ALLHANDS_BOOTSTRAP_TIMEOUT",
                self.subject
            )));
        }
        self.check_open()
    }

    fn check_open(&self) -> Result<()> {
        if self.context.shared().enter()?.base().closing {
            return Err(Error::after_close(&self.subject));
        }
        Ok(())
    }
}

impl Context {
    /// The team of the context that listens at `host:port`, and this one.
    pub async fn connect(&self, listener: &str, token: &str) -> Result<Team> {
        let client = Client::new(self, "connecting to", listener, token)?;
        let mut connection = client.request(CONNECT, false).await?;
        let answer = client.answer(&mut connection).await?.unwrap_or_default();
        let (id, server) = answer.split_first_chunk().ok_or_else(|| {
            Error::bootstrap(format!("{} failed: the listener has hung up", client.subject))
        })?;
        let team = self.connection(u64::from_le_bytes(*id), [server, &client.address])?;
        connection.send(Vec::new());
        // This shows that the listener has heard that, and that the transport works.
        team.exchange(0u8, Some(self.settings().bootstrap_timeout())).await?;
        Ok(team)
    }

    /// The team of a listener's context and a client's.
    pub(super) fn connection(&self, id: u64, addresses: [&[u8]; 2]) -> Result<Team> {
        if addresses[0] == addresses[1] {
            return Err(Error::invalid("a context cannot connect to its own listener; use two contexts"));
        }
        let team = self.team_of_strangers(&addresses, |rank, group| {
            self.world().adopt(id, "connection", rank, Arc::new(Group { is_farm: true, ..group }))
        })?;
        self.shared().enter()?.update(|sub, _| {
            sub.base.teams[team.slot].is_connection = true;
            sub.base.watch_members(team.slot, 0);
        });
        Ok(team)
    }
}
