//! The key-value store of a PMIx launcher, through libpmix loaded at run time.
//!
//! An MPI library in the same process shares libpmix, which counts its initialisations. No fence is used,
//! since it could be taken for one of that library's. If MPI starts after us, Open MPI 5 needs PMIx to be
//! finalised, whereas Open MPI 4 needs it never to have been. So ours ends at once beside the former, and
//! otherwise at exit.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, process, ptr, thread};

use libloading::Library;
use parking_lot::Mutex;

use super::process::{Vars, ancestors, mapped_library};
use super::published::{KEY, Store};
use super::{LIBPMIX, RENDEZVOUS};
use crate::ranks;

// From pmix_common.h. The PMIx standard fixes these values and the layouts below.
const SUCCESS: c_int = 0;
const WILDCARD_RANK: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const UNDEFINED: u16 = 0;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    integer: c_int,
    uint32: u32,
    string: *mut c_char,
    largest: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Published {
    owner: Proc,
    key: [u8; 512],
    value: Value,
}

impl Value {
    /// Reads a value and frees its string.
    ///
    /// # Safety
    ///
    /// PMIx has filled it in and handed it over, and it is taken only once.
    unsafe fn take(&self) -> Option<Entry> {
        // SAFETY: the kind says which field of the union is set, and a string comes from malloc.
        unsafe {
            match self.kind {
                UINT32 => Some(Entry::Number(self.data.uint32)),
                STRING if !self.data.string.is_null() => {
                    let text = CStr::from_ptr(self.data.string).to_string_lossy().into_owned();
                    libc::free(self.data.string.cast());
                    Some(Entry::Text(text))
                }
                _ => None,
            }
        }
    }
}

impl Info {
    fn new(name: &str, kind: u16, data: Data) -> Info {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        Info { key, flags: 0, value: Value { kind, data } }
    }
}

#[derive(Clone, Copy)]
struct Api {
    init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    publish: unsafe extern "C" fn(*const Info, usize) -> c_int,
    lookup: unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// The library, and the process that has to finalise it.
static INITIALISED: Mutex<Option<(Api, u32)>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub struct Pmix {
    api: Api,
    me: Proc,
    size: usize,
    local_size: Option<usize>,
    /// Under Open MPI 5's launcher the record is published and looked up. Getting a key from another host
    /// without a fence can stall there, and make the fence of a later `MPI_Init` hang. Slurm cannot publish.
    is_prrte: bool,
    beside_open_mpi_5: bool,
}

enum Entry {
    Number(u32),
    Text(String),
}

impl Pmix {
    pub fn connect(vars: &Vars) -> io::Result<Pmix> {
        let api = load(vars)?;
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable storage for the result, and no directives are passed.
        api.check("PMIx_Init", unsafe { (api.init)(&mut me, ptr::null(), 0) })?;
        *INITIALISED.lock() = Some((api, process::id()));
        // Launchers count an exit without PMIx_Finalize as a crash.
        // SAFETY: the handler is a plain function that may run at any time from now on.
        unsafe { libc::atexit(finalize) };
        let is_prrte = vars.has("PRTE_LAUNCHED");
        let beside_open_mpi_5 = is_prrte || mapped_library(process::id(), "libopen-pal.so.80").is_some();
        let mut pmix = Pmix { api, me, size: 0, local_size: None, is_prrte, beside_open_mpi_5 };
        let number = |key| match pmix.get(WILDCARD_RANK, key, &[]) {
            Some(Entry::Number(number)) => Some(number as usize),
            _ => None,
        };
        let (size, local_size) = (number(c"pmix.job.size"), number(c"pmix.local.size"));
        pmix.size = size.ok_or_else(|| io::Error::other("the PMIx launcher does not tell the job's size"))?;
        pmix.local_size = local_size;
        Ok(pmix)
    }

    fn get(&self, rank: u32, key: &CStr, directives: &[Info]) -> Option<Entry> {
        let (owner, mut value) = (Proc { rank, ..self.me }, ptr::null_mut());
        let list = if directives.is_empty() { ptr::null() } else { directives.as_ptr() };
        // SAFETY: the arguments outlive the call. On success `value` is ours, from malloc.
        unsafe {
            if (self.api.get)(&owner, key.as_ptr(), list, directives.len(), &mut value) != SUCCESS {
                return None;
            }
            let entry = value.as_ref()?.take();
            libc::free(value.cast::<c_void>());
            entry
        }
    }

    /// Published names are shared by all jobs of one launcher, so ours has the job's in it.
    fn public_name(&self) -> String {
        let namespace = CStr::from_bytes_until_nul(&self.me.namespace).unwrap_or_default();
        format!("{KEY}.{}", namespace.to_str().unwrap_or_default())
    }

    fn write_record(&self, record: &CStr) -> io::Result<()> {
        let mut entry = Info::new(&self.public_name(), STRING, Data { string: record.as_ptr().cast_mut() });
        let api = &self.api;
        // SAFETY: PMIx is initialised. It copies the key and the string, and changes neither.
        unsafe {
            if self.is_prrte {
                return api.check("PMIx_Publish", (api.publish)(&entry, 1));
            }
            api.check("PMIx_Put", (api.put)(GLOBAL_SCOPE, entry.key.as_ptr().cast(), &mut entry.value))?;
            api.check("PMIx_Commit", (api.commit)())
        }
    }

    fn read_record(&self, refresh: bool) -> Option<Entry> {
        let Info { key, value, .. } = Info::new(&self.public_name(), UNDEFINED, Data { largest: [0; 3] });
        if self.is_prrte {
            let mut found = Published { owner: self.me, key, value };
            // SAFETY: `found` has a key and room for the answer, which is ours on success.
            return unsafe {
                ((self.api.lookup)(&mut found, 1, ptr::null(), 0) == SUCCESS).then(|| found.value.take())?
            };
        }
        let directives = [
            Info::new("pmix.timeout", INT, Data { integer: 1 }),
            // After an MPI library's fence, a cached copy of rank 0's keys hides the newer one.
            Info::new("pmix.get.refresh", BOOL, Data { flag: refresh }),
        ];
        self.get(0, CStr::from_bytes_until_nul(&key).ok()?, &directives)
    }

    fn await_record(self, timeout: Duration) -> io::Result<String> {
        let ask_until_answered = move || {
            let began = Instant::now();
            for attempt in 0u64.. {
                match self.read_record(attempt % 2 == 1) {
                    Some(Entry::Text(record)) => return Some(record),
                    _ if began.elapsed() > timeout => break,
                    _ => thread::sleep(Duration::from_millis(1 << attempt.min(7))),
                }
            }
            None
        };
        // On a thread, because a PMIx server may take any time to answer.
        let (sender, answer) = mpsc::channel();
        thread::Builder::new()
            .name("allhands-pmix".into())
            .spawn(move || sender.send(ask_until_answered()))?;
        let late =
            || io::Error::new(io::ErrorKind::TimedOut, ranks::never_joined(&ranks::RANKS, "rank 0", timeout));
        answer.recv_timeout(timeout.saturating_add(Duration::from_secs(2))).ok().flatten().ok_or_else(late)
    }
}

impl Store for Pmix {
    fn size(&self) -> usize {
        self.size
    }

    fn is_one_host(&self) -> bool {
        self.local_size == Some(self.size)
    }

    fn share(self, record: Option<&str>, timeout: Duration) -> io::Result<String> {
        let record = match record {
            Some(record) => self.write_record(&CString::new(record)?).map(|()| record.to_owned())?,
            None => self.await_record(timeout)?,
        };
        if self.beside_open_mpi_5 {
            finalize();
        }
        Ok(record)
    }
}

impl Api {
    fn check(&self, call: &str, status: c_int) -> io::Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: PMIx returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(io::Error::other(format!(
            "PMIX_NAMESPACE and PMIX_RANK are set, but {call} failed with {reason}. Unset them if they are left \
             over from another job, point {LIBPMIX} at the launcher's own libpmix.so.2, or do without PMIx by \
             setting {RENDEZVOUS}"
        )))
    }
}

extern "C" fn finalize() {
    let initialised = INITIALISED.try_lock().and_then(|mut initialised| initialised.take());
    if let Some((api, _)) = initialised.filter(|(_, owner)| *owner == process::id()) {
        // SAFETY: it balances our PMIx_Init, and the library is never unloaded.
        unsafe { (api.finalize)(ptr::null(), 0) };
    }
}

/// Loads the copy that is in this process already, else the user's choice, the launcher's, or the system's.
fn load(vars: &Vars) -> io::Result<Api> {
    let mapped = |pid| mapped_library(pid, "libpmix.so");
    let path = mapped(process::id())
        .or_else(|| vars.get(LIBPMIX).map(str::to_owned))
        .or_else(|| ancestors().find_map(mapped).filter(|path| std::path::Path::new(path).exists()))
        .unwrap_or_else(|| "libpmix.so.2".into());
    // SAFETY: the signatures are those of the PMIx standard. The library is leaked, so they stay callable.
    // Its symbols are global because its plug-ins look for them.
    let api = || unsafe {
        let flags = libc::RTLD_NOW | libc::RTLD_GLOBAL;
        let library: &Library =
            Box::leak(Box::new(libloading::os::unix::Library::open(Some(&path), flags)?.into()));
        Ok(Api {
            init: *library.get(b"PMIx_Init")?,
            finalize: *library.get(b"PMIx_Finalize")?,
            put: *library.get(b"PMIx_Put")?,
            commit: *library.get(b"PMIx_Commit")?,
            get: *library.get(b"PMIx_Get")?,
            publish: *library.get(b"PMIx_Publish")?,
            lookup: *library.get(b"PMIx_Lookup")?,
            error_string: *library.get(b"PMIx_Error_string")?,
        })
    };
    api().map_err(|error: libloading::Error| {
        io::Error::other(format!(
            "PMIX_NAMESPACE and PMIX_RANK are set, but libpmix does not load: {error}. Install it (libpmix2 on \
             Debian), point {LIBPMIX} at it, or do without PMIx by setting {RENDEZVOUS}"
        ))
    })
}
