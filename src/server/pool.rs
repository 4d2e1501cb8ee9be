//! Hands out disjoint sets of GPUs, and never one that someone else is using.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::gpus::{self, Gpu, IDLE_BYTES};
use super::links::Links;
use crate::config::{Hardware, Sweep, Target};
use crate::domain::text;
use crate::engine::variables;

#[derive(Default)]
struct Taken {
    gpus: Vec<String>,
    servers: usize,
}

pub struct Pool {
    /// With none, there is one slot and device variables are left alone.
    pub(super) gpus: Vec<Gpu>,
    pub(super) links: Links,
    most_servers: usize,
    /// Whether a GPU that someone else is using may be taken when no other is free.
    shares: bool,
    /// Absent where the GPUs are only pretended.
    lock_dir: Option<PathBuf>,
    taken: Rc<RefCell<Taken>>,
    pub warning: Option<String>,
}

/// A slot, which is given back when this is dropped.
#[derive(Default)]
pub struct Lease {
    pub(super) gpus: Vec<Gpu>,
    /// Its name in a cluster.
    pub(super) node: Option<String>,
    /// Whether the server is to be told which GPUs are its own.
    pub(super) sets_devices: bool,
    /// Who else was using them, under `share-gpus`.
    pub(super) neighbours: Vec<String>,
    /// What each GPU held before, in bytes.
    held: Vec<Option<u64>>,
    _locks: Vec<File>,
    taken: Option<Rc<RefCell<Taken>>>,
}

pub enum Claim {
    Granted(Lease),
    /// Our own servers are in the way.
    Full,
    /// Someone else is, or a server of ours has not given its memory back yet.
    Occupied(String),
    Impossible(String),
}

impl Lease {
    /// The GPUs that a scheduler has already chosen for this process. It has put the node's name into `node_variable`.
    pub fn inherited(hardware: Option<&Hardware>, node_variable: &str) -> Lease {
        let (found, visible) = (gpus::discover(), visible_devices());
        // Where the scheduler hides the other GPUs, NVML numbers ours from 0 whatever the variable says.
        let gpus = match visible {
            Some(visible) if visible.len() != found.len() => select(&found, &visible)
                .unwrap_or_else(|_| visible.iter().map(|id| Gpu::on_trust(id)).collect()),
            _ => found,
        };
        let mut lease = Lease::default();
        (lease.gpus, lease.node) = (gpus, std::env::var(node_variable).ok());
        for gpu in lease.gpus.iter_mut().filter(|gpu| gpu.model.is_none()) {
            gpu.model = hardware.map(|hardware| hardware.gpu.clone());
        }
        lease
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    /// Whether the driver has freed what a server of ours held.
    pub(super) fn has_memory_back(&self) -> bool {
        let mut gpus = self.gpus.iter().zip(&self.held);
        gpus.all(|(gpu, before)| match before {
            Some(before) if !self.neighbours.is_empty() => {
                gpu.used_bytes() <= Some(before + IDLE_BYTES)
            }
            _ => gpu.occupant().is_none(),
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(mut taken) = self.taken.as_ref().map(|taken| taken.borrow_mut()) {
            taken
                .gpus
                .retain(|id| self.gpus.iter().all(|gpu| gpu.id != *id));
            taken.servers -= 1;
        }
    }
}

fn visible_devices() -> Option<Vec<String>> {
    let listed = variables::DEVICES
        .iter()
        .find_map(|name| std::env::var(name).ok())?;
    // CUDA stops reading at the first entry that names no device, such as -1.
    Some(
        listed
            .split(',')
            .map(str::trim)
            .take_while(|name| {
                name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-")
            })
            .map(str::to_owned)
            .collect(),
    )
}

/// The named GPUs. Without NVML, a name is taken on trust.
fn select(found: &[Gpu], names: &[String]) -> Result<Vec<Gpu>> {
    let pick = |name: &String| {
        let known = found.iter().find(|gpu| gpu.is_called(name));
        ensure!(
            known.is_some() || found.is_empty(),
            "there is no GPU {name}; this machine has {}",
            text::count(found.len(), "GPU")
        );
        Ok(known.cloned().unwrap_or_else(|| Gpu::on_trust(name)))
    };
    names.iter().map(pick).collect()
}

impl Pool {
    /// The GPUs that NVML finds, or else those of `server.hardware`.
    pub fn new(sweep: &Sweep) -> Result<Pool> {
        let real = matches!(sweep.target, Target::Command { .. });
        let found = if real { gpus::discover() } else { Vec::new() };
        let mut pool = match &sweep.hardware {
            Some(hardware) if found.is_empty() => {
                Pool::declared(sweep, hardware, real.then(visible_devices).flatten())?
            }
            _ => Pool::from_found(
                found,
                real.then(visible_devices).flatten(),
                sweep.gpus.as_deref(),
                sweep.parallel,
            )?,
        };
        if let Some((hardware, model)) = sweep.hardware.as_ref().zip(pool.gpu_model())
            && !hardware.is_like(&model)
        {
            pool.warning = Some(format!(
                "server.hardware names {}, but the {model} GPUs of this machine are used",
                hardware.gpu
            ));
        }
        pool.shares = sweep.share_gpus;
        pool.lock_dir = real
            .then(|| std::env::var_os("SERVETUNE_LOCK_DIR").map_or("/tmp".into(), PathBuf::from));
        Ok(pool)
    }

    /// For a run that may take place on another machine, which `server.hardware` describes.
    pub fn for_planning(sweep: &Sweep) -> Result<Pool> {
        match &sweep.hardware {
            Some(hardware) => Pool::declared(sweep, hardware, None),
            None if sweep.is_on_cluster() => Pool::from_found(Vec::new(), None, None, None),
            None => Pool::new(sweep),
        }
    }

    fn declared(sweep: &Sweep, hardware: &Hardware, visible: Option<Vec<String>>) -> Result<Pool> {
        let gpu = |index: usize| Gpu {
            model: Some(hardware.gpu.clone()),
            ..Gpu::on_trust(&index.to_string())
        };
        Pool::from_found(
            (0..hardware.count).map(gpu).collect(),
            visible,
            sweep.gpus.as_deref(),
            sweep.parallel,
        )
    }

    /// The GPUs that a sweep with no `server.gpus` would use, with their ids, if NVML finds any.
    pub fn discover() -> Option<(Hardware, Vec<String>)> {
        let pool = Pool::from_found(gpus::discover(), visible_devices(), None, None).ok()?;
        let hardware = Hardware {
            gpu: pool.gpu_model()?,
            count: pool.gpu_count(),
            memory_bytes: pool.gpu_bytes()?,
            rates: None,
        };
        Some((hardware, pool.gpus.into_iter().map(|gpu| gpu.id).collect()))
    }

    fn from_found(
        found: Vec<Gpu>,
        visible: Option<Vec<String>>,
        wanted: Option<&[String]>,
        parallel: Option<usize>,
    ) -> Result<Pool> {
        let visible = visible.map(|names| select(&found, &names)).transpose()?;
        let mut gpus = match wanted {
            Some(wanted) => select(&found, wanted)?,
            None if found.is_empty() => Vec::new(),
            None => visible.clone().unwrap_or(found),
        };
        let hidden = gpus.iter().find(|gpu| {
            visible
                .as_ref()
                .is_some_and(|visible| !visible.contains(gpu))
        });
        ensure!(
            hidden.is_none(),
            "server.gpus lists GPU {}, which CUDA_VISIBLE_DEVICES hides; list only \
             visible GPUs, by their index on the machine",
            hidden.map_or("", |gpu| &gpu.id)
        );

        // Rates from different models of GPU cannot be ranked together.
        let commonest = gpus
            .iter()
            .rev()
            .max_by_key(|gpu| gpus.iter().filter(|other| other.model == gpu.model).count())
            .and_then(|gpu| gpu.model.clone());
        let others: Vec<String> = gpus
            .extract_if(.., |gpu| gpu.model != commonest)
            .map(|gpu| gpu.id)
            .collect();
        let warning = match commonest {
            Some(model) if !others.is_empty() => Some(format!(
                "only the {model} GPUs are used, and not GPU {}; set server.gpus to choose others",
                others.join(", ")
            )),
            _ => None,
        };
        Ok(Pool {
            most_servers: parallel.unwrap_or(usize::MAX).min(gpus.len().max(1)),
            links: Links::between(&gpus),
            gpus,
            shares: false,
            lock_dir: None,
            taken: Rc::default(),
            warning,
        })
    }

    pub fn gpu_model(&self) -> Option<String> {
        self.gpus.first()?.model.clone()
    }

    /// Of each, by NVML.
    pub fn gpu_bytes(&self) -> Option<u64> {
        self.gpus.first()?.memory_bytes()
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    /// How many servers of this many GPUs can run at once.
    pub fn slots(&self, gpus_each: u32) -> usize {
        if self.gpus.is_empty() {
            1
        } else {
            self.most_servers
                .min(self.links.groups(gpus_each as usize).len())
        }
    }

    fn unclaimed(&self) -> Vec<usize> {
        let taken = self.taken.borrow();
        (0..self.gpus.len())
            .filter(|place| !taken.gpus.contains(&self.gpus[*place].id))
            .collect()
    }

    /// Whether none of our own servers is in the way.
    pub fn has_room(&self, count: u32) -> bool {
        self.taken.borrow().servers < self.most_servers
            && (self.gpus.len() < count as usize
                || self
                    .links
                    .choose(&self.unclaimed(), count as usize)
                    .is_some())
    }

    /// Why a server of this many GPUs can never run here.
    pub fn misfit(&self, count: u32) -> Option<String> {
        if count > 1 && self.gpus.first().is_some_and(|gpu| gpu.instance.is_some()) {
            return Some(format!(
                "it needs {count} GPUs, and a server can use only one MIG instance"
            ));
        }
        (1..count as usize).contains(&self.gpus.len()).then(|| {
            format!(
                "it needs {count} GPUs, and the sweep has {}",
                self.gpus.len()
            )
        })
    }

    pub fn claim(&self, count: u32) -> Claim {
        if let Some(reason) = self.misfit(count) {
            return Claim::Impossible(reason);
        } else if !self.has_room(count) {
            return Claim::Full;
        }
        let count = (count as usize).min(self.gpus.len());
        let (mut locks, mut free, mut obstacle) = (BTreeMap::new(), Vec::new(), String::new());
        for place in self.unclaimed() {
            if self.links.choose(&free, count).is_some() {
                break;
            }
            let locked = self
                .lock(&self.gpus[place])
                .map(|lock| locks.insert(place, lock));
            match locked.err().or_else(|| self.gpus[place].occupant()) {
                Some(reason) => obstacle = reason,
                None => free.push(place),
            }
        }
        let shared = || {
            self.links
                .choose(&locks.keys().copied().collect::<Vec<_>>(), count)
        };
        let group = match self.links.choose(&free, count) {
            None if self.shares => shared(),
            group => group,
        };
        let Some(group) = group else {
            return Claim::Occupied(obstacle);
        };
        let gpus: Vec<Gpu> = group
            .iter()
            .map(|place| self.gpus[*place].clone())
            .collect();
        let mut taken = self.taken.borrow_mut();
        taken.gpus.extend(gpus.iter().map(|gpu| gpu.id.clone()));
        taken.servers += 1;
        Claim::Granted(Lease {
            node: None,
            sets_devices: !gpus.is_empty(),
            neighbours: gpus.iter().filter_map(Gpu::occupant).collect(),
            held: gpus.iter().map(Gpu::used_bytes).collect(),
            gpus,
            _locks: group
                .iter()
                .filter_map(|place| locks.remove(place)?)
                .collect(),
            taken: Some(Rc::clone(&self.taken)),
        })
    }

    /// A starting server holds no memory for its first minute, so only a lock keeps a second servetune away.
    pub(super) fn lock(&self, gpu: &Gpu) -> Result<Option<File>, String> {
        let Some(dir) = &self.lock_dir else {
            return Ok(None);
        };
        let path = dir.join(format!(
            "servetune-gpu-{}.lock",
            gpu.uuid.as_ref().unwrap_or(&gpu.id).replace('/', "-")
        ));
        // Another user's lock file can be locked, though not written.
        let readable_by_all =
            |file: &File| drop(file.set_permissions(PermissionsExt::from_mode(0o644)));
        let file = File::open(&path)
            .or_else(|_| File::create_new(&path).inspect(readable_by_all))
            .map_err(|error| {
                format!(
                    "cannot create {} ({error}); set SERVETUNE_LOCK_DIR",
                    path.display()
                )
            })?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {
                Err(format!("GPU {} is in use by another servetune", gpu.id))
            }
            Err(TryLockError::Error(error)) => Err(format!(
                "cannot lock {} ({error}); set SERVETUNE_LOCK_DIR",
                path.display()
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(models: &[&str]) -> Vec<Gpu> {
        let gpu = |(index, model): (usize, &&str)| Gpu {
            id: index.to_string(),
            uuid: Some(format!("GPU-{index}abc")),
            instance: None,
            model: Some((*model).to_owned()),
        };
        models.iter().enumerate().map(gpu).collect()
    }

    fn ids(pool: &Pool) -> Vec<&str> {
        pool.gpus.iter().map(|gpu| gpu.id.as_str()).collect()
    }

    #[test]
    fn only_visible_gpus_of_one_model_are_used() {
        let visible = Some(["0", "GPU-2a", "3"].map(String::from).to_vec());
        let pool = Pool::from_found(
            machine(&["T4", "H100", "H100", "H100"]),
            visible.clone(),
            None,
            None,
        )
        .unwrap();
        assert_eq!(ids(&pool), ["2", "3"]);
        assert!(pool.warning.unwrap().contains("not GPU 0"));
        let hidden = Pool::from_found(
            machine(&["H100"; 4]),
            visible,
            Some(&["1".to_owned()]),
            None,
        );
        assert!(hidden.is_err_and(|error| error.to_string().contains("hides")));
    }

    #[test]
    fn without_nvml_there_is_one_slot_whatever_the_variable_says() {
        let pool = Pool::from_found(
            Vec::new(),
            Some(vec!["0".to_owned(), "1".to_owned()]),
            None,
            None,
        )
        .unwrap();
        let Claim::Granted(lease) = pool.claim(4) else {
            panic!("no slot")
        };
        assert!(!lease.sets_devices);
        assert!(matches!(pool.claim(1), Claim::Full));
    }
}
