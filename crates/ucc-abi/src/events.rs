//! Execution engines for CPU threads: requests that are posted when the client signals an event.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

use crate::abi::*;
use crate::failure::{Result, borrow, entry, required, unsupported};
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
    unsafe fn update(&self, change: impl FnOnce(&mut Queues)) -> Result<Status> {
        let mut queues = self.queues.lock();
        change(&mut queues);
        let due = if queues.signals > 0 { queues.waiting.pop_front() } else { None };
        let Some(event) = due else { return Ok(OK) };
        queues.signals -= 1;
        drop(queues);
        // SAFETY: the client keeps a triggered request alive until it has ended.
        let status = unsafe { ucc_collective_post(event.req.cast()) };
        self.queues.lock().posted.push_back(Event { ev_type: EVENT_COLLECTIVE_POST, ..event });
        self.has_posted.notify_one();
        Ok(status)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_create(
    team: *const Team,
    params: *const EeParams,
    out: *mut *mut Engine,
) -> Status {
    entry("ucc_ee_create", |_| {
        required(team, "team")?;
        required(params, "parameter structure")?;
        required(out, "place for the engine")?;
        // SAFETY: the caller passes valid parameters and a place for the handle.
        unsafe {
            if (*params).ee_type != EE_CPU_THREAD {
                unsupported!("allhands has execution engines for CPU threads only");
            }
            out.write(Box::into_raw(Box::default()));
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_triggered_post(engine: *const Engine, event: *const Event) -> Status {
    entry("ucc_collective_triggered_post", |_| {
        required(event, "event")?;
        // SAFETY: the caller passes a live engine, and an event that names a live request.
        unsafe {
            required((*event).req, "event's request")?;
            let event =
                Event { ev_type: 0, ev_context: std::ptr::null_mut(), ev_context_size: 0, req: (*event).req };
            borrow(engine, "engine")?.update(|queues| queues.waiting.push_back(event))
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_set_event(engine: *const Engine, _event: *const Event) -> Status {
    // SAFETY: the caller passes a live engine.
    entry("ucc_ee_set_event", |_| unsafe { borrow(engine, "engine")?.update(|queues| queues.signals += 1) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_get_event(engine: *const Engine, out: *mut *mut Event) -> Status {
    entry("ucc_ee_get_event", |_| {
        required(out, "place for the event")?;
        // SAFETY: the caller passes a live engine and a place for the event.
        unsafe {
            let event = borrow(engine, "engine")?.queues.lock().posted.pop_front();
            let Some(event) = event else { return Ok(ERR_NOT_FOUND) };
            out.write(Box::into_raw(Box::new(event)));
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_ack_event(_engine: *const Engine, event: *mut Event) -> Status {
    entry("ucc_ee_ack_event", |_| {
        required(event, "event")?;
        // SAFETY: the caller gives up what `ucc_ee_get_event` made.
        drop(unsafe { Box::from_raw(event) });
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_wait(engine: *const Engine, out: *mut Event) -> Status {
    entry("ucc_ee_wait", |_| {
        required(out, "place for the event")?;
        // SAFETY: the caller passes a live engine.
        let engine = unsafe { borrow(engine, "engine")? };
        let mut queues = engine.queues.lock();
        loop {
            if let Some(event) = queues.posted.pop_front() {
                // SAFETY: the caller passes a place for the event.
                unsafe { out.write(event) };
                return Ok(OK);
            }
            engine.has_posted.wait(&mut queues);
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_ee_destroy(engine: *mut Engine) -> Status {
    entry("ucc_ee_destroy", |_| {
        required(engine, "engine")?;
        // SAFETY: the caller gives up what `ucc_ee_create` made.
        drop(unsafe { Box::from_raw(engine) });
        Ok(OK)
    })
}
