//! What the signals that would end the process do first.

#[cfg(unix)]
pub use os::release_sigterm;
pub use os::{RemovedOnSignal, handle_signals};

#[cfg(unix)]
mod os {
    use std::ffi::{CString, c_char, c_int};
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;
    use std::ptr::null_mut;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicPtr};

    /// Null, or from `CString::into_raw`. Whoever takes it out owns it.
    static UNFINISHED: AtomicPtr<c_char> = AtomicPtr::new(null_mut());

    /// A file that Ctrl-C removes, while this lives and after [`handle_signals`].
    ///
    /// There is room for one, because the command writes one at a time.
    pub struct RemovedOnSignal(());

    impl RemovedOnSignal {
        pub fn new(path: &Path) -> Option<Self> {
            let path = CString::new(path.as_os_str().as_bytes()).ok()?.into_raw();
            if UNFINISHED.compare_exchange(null_mut(), path, SeqCst, SeqCst).is_ok() {
                return Some(Self(()));
            }
            // SAFETY: it came from `into_raw` just now, and was not shared.
            drop(unsafe { CString::from_raw(path) });
            None
        }
    }

    impl Drop for RemovedOnSignal {
        fn drop(&mut self) {
            let path = UNFINISHED.swap(null_mut(), SeqCst);
            if !path.is_null() {
                // SAFETY: it came from `into_raw`, and the swap made it ours alone.
                drop(unsafe { CString::from_raw(path) });
            }
        }
    }

    /// Sets the handlers. They change the whole process, so only the command does this.
    pub fn handle_signals() {
        // SAFETY: the handlers have the signature that `signal` expects, and make only calls that
        // are allowed in one.
        unsafe {
            // A write past `ulimit -f` then fails as it does on a full disk.
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::signal(libc::SIGBUS, report_lost_mapping as *const () as libc::sighandler_t);
            for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
                // What `nohup` or a shell has turned off stays off.
                if libc::signal(signal, end_by as *const () as _) == libc::SIG_IGN {
                    libc::signal(signal, libc::SIG_IGN);
                }
            }
        }
    }

    /// Takes our handler off SIGTERM. A library that listens for it would call that one too.
    pub fn release_sigterm() {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
    }

    fn remove_unfinished() {
        let path = UNFINISHED.swap(null_mut(), SeqCst);
        if !path.is_null() {
            // SAFETY: it is a C string, and after the swap nobody else frees it.
            unsafe { libc::unlink(path) };
        }
    }

    /// Dies of the signal itself, so that a shell's loop stops too.
    extern "C" fn end_by(signal: c_int) {
        remove_unfinished();
        // SAFETY: these calls are allowed in a signal handler, and a set of signals is plain bits.
        unsafe {
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::signal(signal, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_SETMASK, &none, null_mut());
            libc::raise(signal);
            // A container's first process survives that.
            libc::_exit(128 + signal);
        }
    }

    /// Reading a part of a mapped file that is gone becomes an `error:` and exit status 1.
    extern "C" fn report_lost_mapping(_signal: c_int) {
        static REPORTED: AtomicBool = AtomicBool::new(false);
        let text = "error: the model was truncated while in use, or its disk failed\n";
        // SAFETY: these calls are allowed in a signal handler, and `text` is readable.
        unsafe {
            // Every worker may fault at once. The first ends the process.
            while REPORTED.swap(true, SeqCst) {
                libc::pause();
            }
            remove_unfinished();
            libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
            libc::_exit(1);
        }
    }
}

/// Here the next run removes an unfinished file.
#[cfg(not(unix))]
mod os {
    pub struct RemovedOnSignal;

    impl RemovedOnSignal {
        pub fn new(_path: &std::path::Path) -> Option<Self> {
            None
        }
    }

    pub fn handle_signals() {}
}
