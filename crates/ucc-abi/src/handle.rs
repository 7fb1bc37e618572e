//! The pointers that C passes, by what the callee may do with them.
//!
//! Each type has the layout of a pointer, and only C can make one from a raw address. So an export states
//! in its signature what the client must pass, and its body needs no `unsafe`. They wrap raw pointers
//! because a reference would promise that no callback touches the object during the call.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::abi::{OK, Status};
use crate::failure::{Result, null};

/// Null, or an object that lives throughout the call.
#[repr(transparent)]
pub struct Handle<'a, T>(*const T, PhantomData<&'a T>);

impl<'a, T> Handle<'a, T> {
    #[inline(always)]
    pub fn optional(&self) -> Option<&'a T> {
        // SAFETY: the client has passed null or a live object, which the library changes only through cells.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn get(&self, what: &str) -> Result<&'a T> {
        self.optional().ok_or_else(|| null(what))
    }
}

/// Null, or an object that the library has boxed and the client now gives up. Dropping this frees it.
#[repr(transparent)]
pub struct Owned<T>(Option<NonNull<T>>);

impl<T> Owned<T> {
    pub fn free(self, what: &str) -> Result<Status> {
        self.get(what).map(|_| OK)
    }

    pub fn get(&self, what: &str) -> Result<&T> {
        // SAFETY: the object lives until this is dropped.
        self.0.map(|object| unsafe { object.as_ref() }).ok_or_else(|| null(what))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer comes from a box, and the client no longer uses it.
        drop(self.0.map(|object| unsafe { Box::from_raw(object.as_ptr()) }));
    }
}

/// Null, or a place for a result, which may be uninitialised. Writing a `Box` there gives the client a handle.
#[repr(transparent)]
pub struct Out<'a, T>(Option<Place<'a, T>>);

/// An [`Out`] that is not null.
#[repr(transparent)]
pub struct Place<'a, T>(NonNull<T>, PhantomData<&'a mut T>);

impl<'a, T> Out<'a, T> {
    pub fn new(place: &'a mut T) -> Self {
        Self(Some(Place(place.into(), PhantomData)))
    }

    #[inline(always)]
    pub fn optional(&self) -> Option<Place<'_, T>> {
        self.0.as_ref().map(|place| Place(place.0, PhantomData))
    }

    #[inline(always)]
    pub fn place(self, what: &str) -> Result<Place<'a, T>> {
        self.0.ok_or_else(|| null(what))
    }
}

impl<T> Place<'_, T> {
    #[inline(always)]
    pub fn write(self, value: T) {
        // SAFETY: the place is writable and aligned throughout the call. What it held is not dropped.
        unsafe { self.0.write(value) }
    }
}

/// Null, or a structure with a mask, of which the client has initialised only some fields.
#[repr(transparent)]
pub struct Structure<'a, T>(Option<Fields<'a, T>>);

/// A [`Structure`] that is not null. [`crate::abi`] gives it a method for each field that may be used.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Fields<'a, T>(NonNull<T>, PhantomData<&'a T>);

impl<'a, T: Copy> Structure<'a, T> {
    #[inline(always)]
    pub fn optional(&self) -> Option<Fields<'a, T>> {
        self.0
    }

    #[inline(always)]
    pub fn fields(&self, what: &str) -> Result<Fields<'a, T>> {
        self.0.ok_or_else(|| null(what))
    }
}

impl<'a, T> Fields<'a, T> {
    #[cfg(test)]
    pub fn new(structure: &'a mut T) -> Self {
        Self(structure.into(), PhantomData)
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Null, or a terminated string.
#[repr(transparent)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl Text<'_> {
    pub const NULL: Self = Self(std::ptr::null(), PhantomData);

    pub fn read(&self) -> Option<String> {
        // SAFETY: the pointer is not null, so the client has passed a terminated string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}
