//! libibverbs' helpers for reading sysfs.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;

use once_cell::race::OnceBox;

use crate::sys::{self, Errno, Result};

/// Where sysfs is mounted: `SYSFS_PATH`, or `/sys`.
pub fn root() -> &'static CStr {
    static ROOT: OnceBox<CString> = OnceBox::new();
    ROOT.get_or_init(|| {
        let chosen = std::env::var_os("SYSFS_PATH").filter(|_| !sys::is_secure_execution());
        let mut path = chosen.map_or(b"/sys".to_vec(), OsStringExt::into_vec);
        while path.pop_if(|last| *last == b'/').is_some() {}
        Box::new(CString::new(path).unwrap_or_default())
    })
}

/// Reads a file as a C string without its final newline, and returns that string's length.
///
/// The file is opened through libc, so that what `wirecm run` shows is found.
pub fn read(directory: &CStr, file: &CStr, buffer: &mut [u8]) -> Result<usize> {
    let path = [directory.to_bytes(), b"/", file.to_bytes()].concat();
    let path = std::ffi::OsString::from_vec(path);
    let file = std::fs::File::open(path).map_err(sys::from_io)?;
    let read = rustix::io::read(&file, &mut *buffer)?;
    let length = buffer[..read].strip_suffix(b"\n").map_or(read, <[u8]>::len);
    *buffer.get_mut(length).ok_or(Errno::OVERFLOW)? = 0;
    Ok(length)
}
