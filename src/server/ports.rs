//! Free ports, and who listens on one.

use std::collections::HashSet;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Mutex;

use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use super::tree::descendants;

/// A port that is free now, and that this process has not just given to a server that has yet to bind it.
pub fn free_port() -> std::io::Result<u16> {
    const REMEMBERED: usize = 2048;
    static RECENT: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut recent = RECENT
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner);
    loop {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
            .local_addr()?
            .port();
        if !recent.contains(&port) {
            recent.truncate(REMEMBERED);
            recent.insert(0, port);
            return Ok(port);
        }
    }
}

/// How many sockets listen on a port: those held below the process `root`, and the others.
pub fn listeners(port: u16, root: i32) -> (usize, usize) {
    let sockets = procfs::net::tcp()
        .into_iter()
        .chain(procfs::net::tcp6())
        .flatten();
    let reachable =
        |ip: std::net::IpAddr| ip.is_unspecified() || ip.to_canonical() == Ipv4Addr::LOCALHOST;
    let listening = sockets.filter(|socket| {
        socket.state == TcpState::Listen
            && socket.local_address.port() == port
            && reachable(socket.local_address.ip())
    });
    let listening: HashSet<u64> = listening.map(|socket| socket.inode).collect();
    let files = descendants(root)
        .into_iter()
        .filter_map(|pid| Process::new(pid).ok()?.fd().ok())
        .flatten()
        .flatten();
    let held: HashSet<u64> = files
        .filter_map(|file| {
            if let FDTarget::Socket(inode) = file.target {
                Some(inode)
            } else {
                None
            }
        })
        .collect();
    let ours = listening.intersection(&held).count();
    (ours, listening.len() - ours)
}
