//! Execution engines. That of a CPU thread posts a request when the client signals an event. That of a CUDA stream
//! posts it at once, to run after the stream's earlier work and before its later work.

use std::collections::VecDeque;

use allhands_core::MemoryKind;
use allhands_core::cuda::{self, Stream};
use parking_lot::{Condvar, Mutex};

use crate::abi::*;
use crate::failure::{Result, entry, unsupported};
use crate::handle::{Handle, Out, Owned, Structure};
use crate::request::post;
use crate::team::Team;

#[derive(Default)]
struct Engine {
    stream: Option<Stream>,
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
        let due = if queues.signals > 0 || self.stream.is_some() { queues.waiting.pop_front() } else { None };
        let Some(event) = due else { return Ok(OK) };
        queues.signals = queues.signals.saturating_sub(1);
        drop(queues);
        // The client keeps a triggered request until it has ended.
        let status =
            post(event.req, self.stream.map(|it| MemoryKind::Cuda { streams: [it; 2], holds_stream: true }));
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
        let stream = match params.ee_type() {
            EE_CPU_THREAD => None,
            // SAFETY: the context of such an engine is a stream, which the client keeps as long as the engine.
            EE_CUDA_STREAM if cuda::is_loaded() => Some(unsafe { Stream::from_raw(params.ee_context()) }),
            EE_CUDA_STREAM => unsupported!("this process has not loaded the CUDA driver"),
            _ => unsupported!("allhands has execution engines for CPU threads and CUDA streams only"),
        };
        out.write(Box::new(Engine { stream, ..Engine::default() }));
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
