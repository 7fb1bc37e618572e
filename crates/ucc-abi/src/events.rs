//! Execution engines for CPU threads: requests that are posted when the client signals an event.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

use crate::abi::*;
use crate::failure::{Result, entry, unsupported};
use crate::handle::{Handle, Out, Owned, Structure};
use crate::request::ucc_collective_post;
use crate::team::Team;

#[derive(Default)]
struct Engine {
    queues: Mutex<Queues>,
    has_posted: Condvar,
}

#[derive(Default)]
struct Queues {
    /// Events that name a request and await a signal.
    waiting: VecDeque<Event>,
    /// Signals that await a request.
    signals: usize,
    /// Events that tell the client of a post.
    posted: VecDeque<Event>,
}

impl Engine {
    /// Changes the queues, and posts the oldest request if there is a signal for it.
    fn update(&self, change: impl FnOnce(&mut Queues)) -> Result<Status> {
        let mut queues = self.queues.lock();
        change(&mut queues);
        let due = if queues.signals > 0 { queues.waiting.pop_front() } else { None };
        let Some(event) = due else { return Ok(OK) };
        queues.signals -= 1;
        drop(queues);
        // The client keeps a triggered request until it has ended.
        let status = ucc_collective_post(event.req);
        self.queues.lock().posted.push_back(Event { ev_type: EVENT_COLLECTIVE_POST, ..event });
        self.has_posted.notify_one();
        Ok(status)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_create(
    team: Handle<Team>,
    params: Structure<EeParams>,
    out: Out<Box<Engine>>,
) -> Status {
    entry("ucc_ee_create", |_| {
        team.get("team")?;
        let (params, out) = (params.fields("parameter structure")?, out.place("place for the engine")?);
        if params.ee_type() != EE_CPU_THREAD {
            unsupported!("allhands has execution engines for CPU threads only");
        }
        out.write(Box::default());
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_triggered_post(engine: Handle<Engine>, event: Structure<Event>) -> Status {
    entry("ucc_collective_triggered_post", |_| {
        let req = event.fields("event")?.req().required("event's request")?;
        let event = Event { ev_type: 0, ev_context: std::ptr::null_mut(), ev_context_size: 0, req };
        engine.get("engine")?.update(|queues| queues.waiting.push_back(event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_set_event(engine: Handle<Engine>, _event: Structure<Event>) -> Status {
    entry("ucc_ee_set_event", |_| engine.get("engine")?.update(|queues| queues.signals += 1))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_get_event(engine: Handle<Engine>, out: Out<Box<Event>>) -> Status {
    entry("ucc_ee_get_event", |_| {
        let (out, engine) = (out.place("place for the event")?, engine.get("engine")?);
        let Some(event) = engine.queues.lock().posted.pop_front() else { return Ok(ERR_NOT_FOUND) };
        out.write(Box::new(event));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_ack_event(_engine: Handle<Engine>, event: Owned<Event>) -> Status {
    entry("ucc_ee_ack_event", |_| event.free("event"))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_wait(engine: Handle<Engine>, out: Out<Event>) -> Status {
    entry("ucc_ee_wait", |_| {
        let (out, engine) = (out.place("place for the event")?, engine.get("engine")?);
        let mut queues = engine.queues.lock();
        loop {
            if let Some(event) = queues.posted.pop_front() {
                out.write(event);
                return Ok(OK);
            }
            engine.has_posted.wait(&mut queues);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_destroy(engine: Owned<Engine>) -> Status {
    entry("ucc_ee_destroy", |_| engine.free("engine"))
}
