//! Makes the admin socket's file, replaces a stale one, and removes the file at the end.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 128;

/// Removes the socket's file when it is dropped, unless another file has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// Listens at `path`. An error names the path, and says how to correct the common mistakes.
pub(super) fn bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    try_bind(path).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::NotFound => "; make its folder first",
            ErrorKind::PermissionDenied => "; choose a folder that this user can write",
            ErrorKind::InvalidFilename => "; a socket's path has at most 107 bytes",
            _ => "",
        };
        let path = path.display();
        io::Error::new(
            error.kind(),
            format!("cannot make the admin socket {path}: {error}{advice}"),
        )
    })
}

fn try_bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    let (addr, listener) = (SocketAddrUnix::new(path)?, socket()?);
    match net::bind(&listener, &addr) {
        Err(Errno::ADDRINUSE) => {
            remove_stale(path, &addr)?;
            net::bind(&listener, &addr)?;
        }
        bound => bound?,
    }
    let file = SocketFile { path: std::path::absolute(path)?, inode: fs::metadata(path)?.ino() };
    // Nobody can connect before `listen`, so other users never get a chance to.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    net::listen(&listener, BACKLOG)?;
    Ok((listener.into(), file))
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// Removes the file at `path` if it is a socket on which nobody listens, and fails otherwise.
fn remove_stale(path: &Path, addr: &SocketAddrUnix) -> io::Result<()> {
    let in_use = |why| Err(io::Error::new(ErrorKind::AddrInUse, why));
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return in_use("a file that is no socket is there; remove it, or choose another path");
    }
    match net::connect(socket()?, addr) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path),
        Ok(()) | Err(Errno::AGAIN) => {
            in_use("a running process has it; stop that, or choose another path")
        }
        Err(error) => Err(error.into()),
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
