//! Accepting a bounded number of connections, dropping those that fall silent, and shutting down.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Sleep, sleep};

use super::memory::BUFFER_BYTES;
use super::{Server, routes};

/// A connection that is idle for less than this is probably about to send a request.
const GRACE: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);
/// The system lets us write again only when much of this is free. With the megabytes that it would
/// choose itself, a slow reader would seem to have stopped.
const SEND_BUFFER_BYTES: usize = 64 << 10;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What one connection is doing.
struct Activity {
    /// The requests whose replies are not yet complete.
    requests: usize,
    /// Whether a reply waits for the client to read.
    is_blocked: bool,
    /// When a reply last made progress.
    since: Instant,
}

impl Activity {
    fn idle_since(&self) -> Option<Instant> {
        (self.requests == 0 && !self.is_blocked).then_some(self.since)
    }
}

/// Counts as a request of its connection until it is dropped.
struct Busy(Arc<Mutex<Activity>>);

impl Busy {
    fn new(activity: &Arc<Mutex<Activity>>) -> Self {
        lock(activity).requests += 1;
        Self(activity.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        lock(&self.0).requests -= 1;
    }
}

#[derive(Default)]
struct Connections {
    open: Vec<(JoinHandle<()>, Arc<Mutex<Activity>>)>,
    /// Whether a client waits for a place. Replies then close their connections.
    is_crowded: bool,
}

impl Connections {
    /// Whether there is a place for one more, after closing the longest idle if need be.
    fn make_room(&mut self, limit: usize) -> bool {
        self.open.retain(|(task, _)| !task.is_finished());
        let idle = self.open.iter().enumerate();
        let idle = idle.filter_map(|(at, (_, activity))| Some((lock(activity).idle_since()?, at)));
        if self.open.len() >= limit
            && let Some((_, at)) = idle.min().filter(|(since, _)| since.elapsed() >= GRACE)
        {
            self.open.swap_remove(at).0.abort();
        }
        self.open.len() < limit
    }

    #[cfg(unix)]
    fn are_idle(&self) -> bool {
        let mut open = self.open.iter().filter(|(task, _)| !task.is_finished());
        open.all(|(_, activity)| lock(activity).idle_since().is_some())
    }
}

/// Starts the thread that does the networking.
pub fn listen(listener: std::net::TcpListener, server: Arc<Server>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()?;
    let connections = Arc::new(Mutex::default());
    listener.set_nonblocking(true)?;
    let entered = runtime.enter();
    let listener = TcpListener::from_std(listener)?;
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        crate::sys::release_sigterm();
        tokio::spawn(shut_down(
            signal(SignalKind::terminate())?,
            server.clone(),
            connections.clone(),
        ));
    }
    drop(entered);
    let work = move || runtime.block_on(accept(listener, server, connections));
    std::thread::Builder::new().spawn(work).map(drop)
}

/// After SIGTERM, requests have the timeout to finish, or until a second one. The rest get an error.
#[cfg(unix)]
async fn shut_down(
    mut signal: tokio::signal::unix::Signal,
    server: Arc<Server>,
    connections: Arc<Mutex<Connections>>,
) {
    use super::scheduler::Message;

    signal.recv().await;
    server.status().is_closing = true;
    server.log.write("shutting down");
    for (patience, next) in [(server.timeout, Message::Abort), (4 * GRACE, Message::Exit)] {
        let began = Instant::now();
        while !lock(&connections).are_idle() && began.elapsed() < patience {
            if tokio::time::timeout(POLL, signal.recv()).await.is_ok() {
                break;
            }
        }
        let _ = server.scheduler.send(next);
    }
}

/// Clients beyond the limit wait in the system's own queue.
async fn accept(listener: TcpListener, server: Arc<Server>, connections: Arc<Mutex<Connections>>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely, until a connection ends.
            lock(&connections).make_room(0);
            sleep(10 * POLL).await;
            continue;
        };
        while !lock(&connections).make_room(server.limits.connections) {
            lock(&connections).is_crowded = true;
            sleep(POLL).await;
        }
        let activity = Activity { requests: 0, is_blocked: false, since: Instant::now() };
        let activity = Arc::new(Mutex::new(activity));
        let task = converse(stream, server.clone(), activity.clone(), connections.clone());
        let mut connections = lock(&connections);
        connections.is_crowded = false;
        connections.open.push((tokio::spawn(task), activity));
    }
}

async fn converse(
    stream: TcpStream,
    server: Arc<Server>,
    activity: Arc<Mutex<Activity>>,
    connections: Arc<Mutex<Connections>>,
) {
    let _ = stream.set_nodelay(true);
    let _ = socket2::SockRef::from(&stream).set_send_buffer_size(SEND_BUFFER_BYTES);
    let service = service_fn(|request| async {
        let busy = Busy::new(&activity);
        let mut response = routes::respond(&server, request).await;
        if lock(&connections).is_crowded {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        // The closure, and with it `busy`, lives for as long as the body does.
        let hold = move |frame: Frame<Bytes>| {
            let _ = &busy;
            frame
        };
        Ok::<_, Infallible>(response.map(|body| body.map_frame(hold)))
    });
    let (timeout, activity) = (server.timeout, activity.clone());
    // An error here is the client's, and it is gone.
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(timeout)
        .max_buf_size(BUFFER_BYTES)
        .writev(true)
        .serve_connection(
            TokioIo::new(WriteTimeout { stream, timeout, deadline: None, activity }),
            service,
        )
        .await;
}

/// A stream whose writes fail when the client has read nothing for too long.
struct WriteTimeout {
    stream: TcpStream,
    timeout: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
    activity: Arc<Mutex<Activity>>,
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, timeout, deadline, activity } = &mut *self;
        let (written, mut activity) = (Pin::new(stream).poll_write(context, bytes), lock(activity));
        activity.is_blocked = written.is_pending();
        if written.is_ready() {
            (*deadline, activity.since) = (None, Instant::now());
            return written;
        }
        ready!(deadline.get_or_insert_with(|| Box::pin(sleep(*timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl AsyncRead for WriteTimeout {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}
