//! The GPUs, shared memory, open files and the disk.

use std::collections::BTreeSet;
use std::path::Path;

use super::check::{Check, Status, valid};
use crate::config::{Sweep, Target};
use crate::domain::text;
use crate::load::raise_file_limit;
use crate::server::Pool;

/// vLLM's workers talk through shared memory, and a container's default of 64 MiB is too little for them.
const SHARED_BYTES: u64 = 1 << 30;
/// Logs and records of a large sweep.
const RESULT_BYTES: u64 = 200 << 20;
/// An overload of a server with vLLM's default cap.
const STREAMS: usize = 4096;

/// On the file system on which this path lies, or would.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path).ok()?;
    let found = path
        .ancestors()
        .find_map(|path| nix::sys::statvfs::statvfs(path).ok())?;
    Some(found.blocks_available() * found.fragment_size())
}

fn room(name: &'static str, path: &str, needed: u64, lacking: Status, cure: &str) -> Option<Check> {
    let free = free_bytes(Path::new(path))?;
    let found = format!("{} free in {path}", text::bytes(free));
    Some(if free < needed {
        Check::new(
            name,
            lacking,
            format!(
                "{found}, where {} may be needed; {cure}",
                text::bytes(needed)
            ),
        )
    } else {
        Check::new(name, Status::Ok, found)
    })
}

fn gpus(sweep: &Sweep, pool: &Pool, sizes: &BTreeSet<u32>) -> Vec<Check> {
    let survey = pool.describe();
    let mut checks = vec![match survey.summary {
        Some(summary) => Check::new("gpus", Status::Ok, summary),
        None => Check::new(
            "gpus",
            Status::Warning,
            "NVML finds no GPU, so one server runs at a time; check `nvidia-smi`, or name other devices in server.hardware",
        ),
    }];
    checks.extend(
        pool.warning
            .iter()
            .map(|text| Check::new("gpus", Status::Warning, text)),
    );
    for &size in sizes {
        if pool.slots(size) == 0 {
            let message = format!(
                "some candidates need {size} GPUs; lower the parallel sizes, or list more in server.gpus"
            );
            checks.push(Check::new("gpus", Status::Problem, message));
        } else if size > 1 {
            checks.extend(
                pool.describe_links(size)
                    .map(|links| Check::new("links", Status::Ok, links)),
            );
        }
    }
    let is_blocked = sizes
        .iter()
        .any(|size| matches!(pool.claim(*size), crate::server::Claim::Occupied(_)));
    let status = if is_blocked {
        Status::Problem
    } else {
        Status::Warning
    };
    let cure = if sweep.share_gpus {
        "the rates there may be too low"
    } else {
        "free it, choose others with server.gpus, or set server.share-gpus"
    };
    checks.extend(
        survey
            .holders
            .iter()
            .map(|holder| Check::new("gpus", status, format!("{holder}; {cure}"))),
    );
    checks
}

/// With the memory of one GPU in bytes, where that is known.
pub fn checks(sweep: &Sweep) -> (Vec<Check>, Option<u64>) {
    let (mut checks, mut gpu_bytes) = (Vec::new(), None);
    if matches!(sweep.target, Target::Command { .. }) && !sweep.is_on_cluster() {
        let sizes: BTreeSet<u32> = valid(sweep).map(|candidate| candidate.gpus()).collect();
        match Pool::new(sweep) {
            Ok(pool) => {
                checks.extend(gpus(sweep, &pool, &sizes));
                gpu_bytes = pool.describe().memory_bytes;
            }
            Err(error) => checks.push(Check::new("gpus", Status::Problem, error)),
        }
        let lacking = if sizes.last() > Some(&1) {
            Status::Problem
        } else {
            Status::Warning
        };
        checks.extend(room(
            "shared memory",
            "/dev/shm",
            SHARED_BYTES,
            lacking,
            "in a container, add --ipc host or --shm-size",
        ));
    }
    checks.extend(room(
        "disk",
        "results",
        RESULT_BYTES,
        Status::Problem,
        "free some, or give `run` another --out",
    ));
    checks.push(match raise_file_limit(STREAMS) {
        Ok(()) => Check::new(
            "open files",
            Status::Ok,
            format!("enough for {STREAMS} streams"),
        ),
        Err(error) => Check::new("open files", Status::Warning, error),
    });
    (
        checks,
        gpu_bytes.or(sweep
            .hardware
            .as_ref()
            .map(|hardware| hardware.memory_bytes)),
    )
}
